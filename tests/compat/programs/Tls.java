import java.sql.*;
import java.util.*;

/** Prints, for each URL, the SQLSTATE that ends a query which the driver cancels. */
public class Tls {
    public static void main(String[] urls) {
        List<String> seen = new ArrayList<>();
        for (String url : urls) {
            try (Connection connection = DriverManager.getConnection(url)) {
                Statement statement = connection.createStatement();
                statement.setQueryTimeout(1);
                statement.execute("SELECT pg_sleep(30)");
                seen.add("\"finished\"");
            } catch (SQLException error) {
                seen.add('"' + error.getSQLState() + '"');
            }
        }
        System.out.println(seen);
    }
}
