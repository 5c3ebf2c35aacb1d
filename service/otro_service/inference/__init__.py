"""The path of a request, from a padded prompt to padded frames."""
