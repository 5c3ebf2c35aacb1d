"""What all of OTRO's other packages share: errors, files, schemas and keys."""
