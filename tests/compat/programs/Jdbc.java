import java.sql.*;
import java.util.*;
import java.util.concurrent.Callable;
import org.postgresql.PGConnection;

/** Runs each scenario under each set of driver options, and prints what the app was shown. */
public class Jdbc {
  static final String DIRECT = System.getenv("DIRECT_URL"), PROXY = System.getenv("PROXY_URL");
  static final String INSERT = "INSERT INTO items VALUES (?, ?)";
  static final String IDS = "SELECT id FROM items ORDER BY id";
  static final List<String> results = new ArrayList<>();
  static Connection observer;

  interface Work {
    void run() throws SQLException;
  }

  public static void main(String[] optionSets) throws Exception {
    observer = DriverManager.getConnection(DIRECT);
    for (String options : optionSets) {
      // SCRAM is slow in a cold JVM, so only the last scenario logs in with it.
      String rest = "&user=md5_user&" + options;
      String direct = DIRECT + rest, proxy = PROXY + rest;
      note(options, "direct", () -> ordinary(direct, ""));
      note(options, "untagged", () -> ordinary(proxy, ""));
      note(options, "tagged", () -> ordinary(proxy, "/*timeout='10min'*/ "));
      note(options, "budget", () -> budget(proxy));
      note(options, "idle", () -> idle(proxy, false));
      note(options, "idle, error caught", () -> idle(proxy, true));
    }
    note("", "setQueryTimeout", Jdbc::queryTimeout);
    System.out.println("{" + String.join(",", results) + "}");
  }

  static List<Object> ordinary(String url, String tag) throws SQLException {
    List<Object> seen = new ArrayList<>();
    try (Connection c = open(url)) {
      PreparedStatement insert = c.prepareStatement(tag + INSERT);
      // Past prepareThreshold, for the statement and for COMMIT.
      c.setAutoCommit(false);
      for (int id = 1; id <= 7; id++) {
        seen.add(fill(insert, id).executeUpdate());
        c.commit();
      }
      for (int id = 8; id <= 300; id++) fill(insert, id).addBatch();
      seen.add(Arrays.toString(insert.executeBatch()));
      Savepoint savepoint = c.setSavepoint();
      seen.add(outcome(() -> fill(insert, 1).executeUpdate()));
      seen.add(outcome(() -> column(c, tag + IDS)));
      c.rollback(savepoint);
      PreparedStatement pages = c.prepareStatement(tag + "SELECT id || name FROM items ORDER BY id");
      pages.setFetchSize(40);
      for (ResultSet rows = pages.executeQuery(); rows.next(); ) seen.add(rows.getString(1));
      c.commit();
      c.setAutoCommit(true);
      for (int id : new int[] {301, 1, 302}) fill(insert, id).addBatch();
      seen.add(outcome(insert::executeBatch));
      seen.add(column(c, tag + IDS));
      seen.add(c.getWarnings());
    }
    return seen;
  }

  static List<Object> budget(String url) throws SQLException {
    try (Connection c = open(url)) {
      PreparedStatement slow = c.prepareStatement("/*timeout='50ms'*/ SELECT pg_sleep(30)");
      String alone = outcome(slow::execute);
      c.setAutoCommit(false);
      String inBlock = outcome(slow::execute);
      c.rollback();
      fill(c.prepareStatement(INSERT), 2).execute();
      c.commit();
      return List.of(alone, inBlock, column(c, IDS));
    }
  }

  static List<Object> idle(String url, boolean between) throws Exception {
    try (Connection c = open(url)) {
      PreparedStatement insert = c.prepareStatement(INSERT);
      c.setAutoCommit(false);
      // Until the driver sends COMMIT as a bare Bind.
      for (int i = 0; i < 6; i++) {
        column(c, IDS);
        c.commit();
      }
      fill(insert, 1).execute();
      c.createStatement().execute("/*deadline='" + (System.currentTimeMillis() + 100) + "'*/");
      int pid = c.unwrap(PGConnection.class).getBackendPID();
      String isIdle = "SELECT 1 FROM pg_stat_get_activity(" + pid + ") WHERE state = 'idle'";
      while (column(observer, isIdle).isEmpty()) Thread.sleep(10);
      if (between) outcome(() -> fill(insert, 3).execute());
      String commit = outcome(c::commit);
      c.rollback();
      fill(insert, 2).execute();
      c.commit();
      return List.of(commit, column(c, IDS));
    }
  }

  static List<Object> queryTimeout() throws SQLException {
    try (Connection c = open(PROXY);
        Statement statement = c.createStatement()) {
      statement.setQueryTimeout(1);
      String slow = outcome(() -> statement.execute("/*timeout='10min'*/ SELECT pg_sleep(30)"));
      return List.of(slow, column(c, "SELECT 1"));
    }
  }

  static Connection open(String url) throws SQLException {
    Connection c = DriverManager.getConnection(url);
    c.createStatement().execute("CREATE TEMP TABLE items (id int PRIMARY KEY, name text)");
    return c;
  }

  static PreparedStatement fill(PreparedStatement insert, int id) throws SQLException {
    insert.setInt(1, id);
    insert.setString(2, "/*timeout=0ms*/");
    return insert;
  }

  static List<String> column(Connection c, String sql) throws SQLException {
    List<String> values = new ArrayList<>();
    try (Statement statement = c.createStatement()) {
      for (ResultSet rows = statement.executeQuery(sql); rows.next(); )
        values.add(rows.getString(1));
    }
    return values;
  }

  static String outcome(Work work) {
    try {
      work.run();
      return "ok";
    } catch (SQLException error) {
      return error.getSQLState();
    }
  }

  static void note(String options, String name, Callable<Object> scenario) {
    String result;
    try {
      result = scenario.call().toString();
    } catch (Exception error) {
      result = "crashed: " + error.toString().replaceAll("[\"\\\\\\s]", " ");
    }
    results.add("\"" + (options + " " + name).trim() + "\":\"" + result + "\"");
  }
}
