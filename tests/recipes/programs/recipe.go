// Uses the pgx recipe of docs/recipes.md, which the test fills in, and prints what it saw.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/jackc/pgx/v5"
	"github.com/jackc/pgx/v5/pgconn"
	"github.com/jackc/pgx/v5/pgxpool"
)

// RECIPE 0

func search(ctx context.Context, pool *pgxpool.Pool, name string) error {
	// RECIPE 1
	if err != nil {
		return err
	}
	rows.Close()
	return rows.Err()
}

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func outcome(err error) string {
	var failure *pgconn.PgError
	if errors.As(err, &failure) {
		return failure.Code
	}
	if errors.Is(err, context.DeadlineExceeded) {
		return "expired"
	}
	return fmt.Sprint(err)
}

type work func(context.Context, pgx.Tx) error

func request(db beginner, millis int, do work) string {
	ctx, cancel := context.WithTimeout(context.Background(), time.Duration(millis)*time.Millisecond)
	defer cancel()
	tx, err := begin(ctx, db)
	if err != nil {
		return outcome(err)
	}
	defer tx.Rollback(context.Background())
	if err := do(ctx, tx); err != nil {
		return outcome(err)
	}
	return outcome(tx.Commit(ctx))
}

func write(seconds int) work {
	return func(ctx context.Context, tx pgx.Tx) error {
		_, err := tx.Exec(ctx, "INSERT INTO orders SELECT FROM pg_sleep($1)", seconds)
		return err
	}
}

func main() {
	ctx := context.Background()
	pool := must(pgxpool.New(ctx, os.Getenv("DATABASE_URL")+"?pool_max_conns=1"))
	value := func(sql string) (found any) {
		must(0, pool.QueryRow(ctx, sql).Scan(&found))
		return found
	}
	backend := value("SELECT pg_backend_pid()")
	seen := map[string]any{}

	for number := 0; number < 50; number++ {
		request(pool, 60_000+number, write(0))
	}
	prepared := "SELECT count(*) FROM pg_prepared_statements WHERE statement LIKE "
	seen["cached"] = value(prepared + "'INSERT%'")
	seen["cached deadlines"] = value(prepared + "'/*deadline%'")
	seen["slow"] = request(pool, 500, write(5))
	seen["too late"] = request(pool, 90, write(0))
	seen["batch"] = request(pool, 500, func(ctx context.Context, tx pgx.Tx) error {
		batch := &pgx.Batch{}
		batch.Queue("INSERT INTO orders DEFAULT VALUES")
		batch.Queue("SELECT pg_sleep($1)", 5)
		return tx.SendBatch(ctx, batch).Close()
	})
	request(pool, 60_000, func(ctx context.Context, tx pgx.Tx) error {
		var text string
		defer func() { seen["hinted"] = text }()
		return tx.QueryRow(ctx, "/*+ SeqScan(orders) */ SELECT current_query()").Scan(&text)
	})
	seen["constant tag"] = []string{outcome(search(ctx, pool, "a")), outcome(search(ctx, pool, "a"))}
	seen["orders"] = value("SELECT count(*) FROM orders")
	seen["same backend"] = backend == value("SELECT pg_backend_pid()")

	connection := must(pgx.Connect(ctx, os.Getenv("DATABASE_URL")))
	seen["no pool"] = request(connection, 500, write(5))
	brief, cancel := context.WithTimeout(ctx, 200*time.Millisecond)
	defer cancel()
	_, err := connection.Exec(brief, "SELECT 'no tag', pg_sleep(60)")
	seen["no tag"] = []any{outcome(err), connection.IsClosed()}
	json.NewEncoder(os.Stdout).Encode(seen)
}
