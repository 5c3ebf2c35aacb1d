"""The operator's side of the tenants document. It needs no compiler, so it ships here."""
