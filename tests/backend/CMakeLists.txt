# Tests of the public Endpoint.
