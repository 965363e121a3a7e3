// Connects as the environment says. Prints the value of one query, and the error of a second.
package main

import (
	"context"
	"fmt"
	"log"
	"os"

	"github.com/jackc/pgx/v5/pgxpool"
)

func main() {
	ctx := context.Background()
	pool, err := pgxpool.New(ctx, os.Getenv("DATABASE_URL"))
	if err != nil {
		log.Fatal(err)
	}
	var seen string
	if err := pool.QueryRow(ctx, os.Args[1]).Scan(&seen); err != nil {
		log.Fatal(err)
	}
	_, err = pool.Exec(ctx, os.Args[2])
	fmt.Println(seen, err)
}
