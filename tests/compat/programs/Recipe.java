import java.sql.*;
import java.time.Instant;
import java.util.*;

/** The JDBC recipe of docs/recipes.md. */
public class Recipe {
  static void setDeadline(Connection connection, Instant deadline) throws SQLException {
    try (Statement statement = connection.createStatement()) {
      statement.execute("/*deadline='" + deadline.toEpochMilli() + "'*/");
    }
  }

  static String sleep(Connection connection, String tags, int seconds) {
    try (PreparedStatement statement = connection.prepareStatement(tags + "SELECT pg_sleep(?)")) {
      statement.setInt(1, seconds);
      statement.execute();
      return "ok";
    } catch (SQLException error) {
      return error.getSQLState();
    }
  }

  public static void main(String[] arguments) throws Exception {
    Connection connection = DriverManager.getConnection(System.getenv("PROXY_URL"));
    connection.setAutoCommit(false);
    Set<String> fast = new TreeSet<>();
    for (int request = 0; request < 50; request++) {
      setDeadline(connection, Instant.now().plusSeconds(60 + request));
      fast.add(sleep(connection, "", 0));
      connection.commit();
    }
    ResultSet prepared = connection.createStatement().executeQuery(
        "SELECT count(*) FILTER (WHERE statement LIKE '%pg_sleep($1)'),"
            + " count(*) FILTER (WHERE statement LIKE '/*deadline%') FROM pg_prepared_statements");
    prepared.next();
    setDeadline(connection, Instant.now().plusMillis(200));
    String transaction = sleep(connection, "", 30);
    connection.rollback();
    connection.setAutoCommit(true);
    String autocommit = sleep(connection, "/*timeout='100ms',route='search'*/ ", 30);
    System.out.printf(
        "{\"fast\": \"%s\", \"cached\": %d, \"deadlines\": %d, \"slow\": [\"%s\", \"%s\"]}",
        fast, prepared.getInt(1), prepared.getInt(2), transaction, autocommit);
  }
}
