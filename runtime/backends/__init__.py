"""What differs between devices: products, attention and sampling."""
