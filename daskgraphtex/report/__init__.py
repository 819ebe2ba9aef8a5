"""Self-contained HTML reports of a store and of maps. Only this package imports matplotlib and Jinja."""
