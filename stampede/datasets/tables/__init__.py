"""CSV and Parquet files with a row for each logged decision."""
