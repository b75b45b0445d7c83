"""Front ends: a file or an object from another framework in, a `Graph` out."""
