"""The rules of earlier releases, with which their stored runs go on. Stored weights depend on every detail of them."""
