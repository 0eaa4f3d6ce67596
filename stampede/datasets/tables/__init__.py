"""CSV and Parquet files with a row for each logged decision, read and sorted by DuckDB."""
