"""MySQL's and MariaDB's dialect and drivers."""
