import java.sql.*;
import java.time.Instant;
import java.util.*;

/** Uses the JDBC recipe of docs/recipes.md, which the test fills in. */
public class Recipe {
  // RECIPE 0

  static PreparedStatement search(Connection connection) throws SQLException {
    return // RECIPE 1
  }

  static String sleep(Connection connection, int seconds) {
    try (PreparedStatement statement = connection.prepareStatement("SELECT pg_sleep(?)")) {
      statement.setInt(1, seconds);
      statement.execute();
      return "ok";
    } catch (SQLException error) {
      return error.getSQLState();
    }
  }

  public static void main(String[] arguments) throws Exception {
    Connection connection = DriverManager.getConnection(System.getenv("PROXY_URL"));
    Set<String> fast = new TreeSet<>();
    for (int request = 0; request < 50; request++) {
      begin(connection, Instant.now().plusSeconds(60 + request));
      fast.add(sleep(connection, 0));
      connection.commit();
    }
    ResultSet prepared = connection.createStatement().executeQuery(
        "SELECT count(*) FILTER (WHERE statement LIKE '%pg_sleep($1)'),"
            + " count(*) FILTER (WHERE statement LIKE '/*deadline%') FROM pg_prepared_statements");
    prepared.next();
    begin(connection, Instant.now().plusMillis(200));
    String transaction = sleep(connection, 30);
    connection.rollback();
    connection.setAutoCommit(true);
    connection.createStatement().execute(
        "CREATE TEMP VIEW items AS SELECT 'a' AS name FROM pg_sleep(30)");
    String autocommit = "ok";
    try (PreparedStatement statement = search(connection)) {
      statement.setString(1, "a");
      statement.execute();
    } catch (SQLException error) {
      autocommit = error.getSQLState();
    }
    System.out.printf(
        "{\"fast\": \"%s\", \"cached\": %d, \"deadlines\": %d, \"slow\": [\"%s\", \"%s\"]}",
        fast, prepared.getInt(1), prepared.getInt(2), transaction, autocommit);
  }
}
