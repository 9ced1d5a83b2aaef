import com.sun.net.httpserver.HttpServer;
import com.zaxxer.hikari.HikariConfig;
import com.zaxxer.hikari.HikariDataSource;
import com.zaxxer.hikari.metrics.IMetricsTracker;
import java.net.InetAddress;
import java.net.InetSocketAddress;
import java.sql.Connection;
import java.sql.SQLException;
import java.util.Locale;
import java.util.concurrent.atomic.AtomicLong;

/**
 * Twelve request threads on a HikariCP pool of four: `java Shop.java JDBC_URL LEAK_ONE_IN`.
 *
 * <p>Debian's HikariCP comes without its Prometheus exporters, so this serves the pool's own
 * metrics under Micrometer's names. It prints the port, and runs until its input closes.
 */
public class Shop {
    static final AtomicLong requests = new AtomicLong();
    static final AtomicLong returns = new AtomicLong();
    static final AtomicLong heldMillis = new AtomicLong();
    static final AtomicLong timeouts = new AtomicLong();

    public static void main(String[] args) throws Exception {
        var config = new HikariConfig();
        config.setJdbcUrl(args[0]);
        config.setMaximumPoolSize(4);
        config.setConnectionTimeout(1000);
        config.setMetricsTrackerFactory((name, stats) -> new IMetricsTracker() {
            public void recordConnectionUsageMillis(long millis) {
                returns.incrementAndGet();
                heldMillis.addAndGet(millis);
            }

            public void recordConnectionTimeout() {
                timeouts.incrementAndGet();
            }
        });
        var pool = new HikariDataSource(config);
        int leakOneIn = Integer.parseInt(args[1]);
        for (int i = 0; i < 12; i++) {
            new Thread(() -> serve(pool, leakOneIn)).start();
        }

        var http = HttpServer.create(new InetSocketAddress(InetAddress.getLoopbackAddress(), 0), 0);
        http.createContext("/", exchange -> {
            byte[] page = metrics(pool).getBytes();
            exchange.sendResponseHeaders(200, page.length);
            exchange.getResponseBody().write(page);
            exchange.close();
        });
        http.start();
        System.out.println(http.getAddress().getPort());
        System.in.read();
        System.exit(0);
    }

    static void serve(HikariDataSource pool, int leakOneIn) {
        while (true) {
            try {
                Connection connection = pool.getConnection();
                connection.createStatement().execute("SELECT pg_sleep(0.02)");
                if (leakOneIn > 0 && requests.incrementAndGet() % leakOneIn == 0) {
                    continue; // Leaks the connection.
                }
                connection.close();
            } catch (SQLException timedOut) {
                // The next request tries again.
            }
        }
    }

    static String metrics(HikariDataSource pool) {
        var now = pool.getHikariPoolMXBean();
        return line("active", now.getActiveConnections())
                + line("idle", now.getIdleConnections())
                + line("pending", now.getThreadsAwaitingConnection())
                + line("max", pool.getMaximumPoolSize())
                + line("timeout_total", timeouts.get())
                + line("usage_seconds_count", returns.get())
                + line("usage_seconds_sum", heldMillis.get() / 1000.0);
    }

    static String line(String name, double value) {
        return String.format(
                Locale.ROOT, "hikaricp_connections_%s{pool=\"HikariPool-1\",} %f\n", name, value);
    }
}
