"""What every route shares: connections, access, bodies, errors and replies."""
