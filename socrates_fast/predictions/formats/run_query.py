"""Run the SELECT on stdin and save its result: python run_query.py FOLDER RESULT.parquet MOST_ROWS.

This has a process of its own, because DuckDB looks for a relative path in the working directory first, and
changing that would affect every thread of the caller.
"""

import os
import sys

OFFLINE = {"autoinstall_known_extensions": "false", "autoload_known_extensions": "false"}

if __name__ == "__main__":
    import duckdb

    folder, result, most_rows = sys.argv[1:]
    os.chdir(folder)
    # Rows that do not fit in memory spill beside the result, and not into the user's folder.
    database = duckdb.connect(config={**OFFLINE, "temp_directory": f"{result}.tmp"})
    database.execute("SET enable_progress_bar = false; SET lock_configuration = true")
    try:
        statements = database.extract_statements(sys.stdin.read())
        if [statement.type for statement in statements] != [duckdb.StatementType.SELECT]:
            sys.exit("it must be a single SELECT, and a PIVOT must list its values with IN")
        database.sql(statements[0]).limit(int(most_rows) + 1).write_parquet(result)
        if database.read_parquet(result).shape[0] > int(most_rows):
            sys.exit(f"it gives more than {int(most_rows):,} rows, which is the limit")
    except duckdb.Error as error:
        sys.exit(" ".join(str(error).split("\n\n")[0].split())[:500])
