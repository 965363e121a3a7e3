"""Functions that save a limit and set it again for the session."""

PEEK = "CREATE FUNCTION peek() RETURNS text RETURN current_setting('statement_timeout')"
PEEK_AT_BOTH = PEEK + " || ' ' || current_setting('lock_timeout')"
SAVES_AND_RESTORES = """
CREATE FUNCTION patient(really bool) RETURNS text LANGUAGE plpgsql AS $$
DECLARE saved text := current_setting('statement_timeout');
BEGIN
  IF really THEN
    SET statement_timeout = 0;
    PERFORM set_config('statement_timeout', saved, false);
  END IF;
  RETURN saved;
END $$"""
NOT_YET_A_SAVER = "CREATE FUNCTION patient(really bool) RETURNS text RETURN ''"
BECOMES_A_SAVER = SAVES_AND_RESTORES.replace("CREATE", "CREATE OR REPLACE")
ATOMIC = """CREATE OR REPLACE FUNCTION again() RETURNS text
BEGIN ATOMIC SELECT set_config({0}, current_setting({0}), false); END"""
