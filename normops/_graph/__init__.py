"""Find norms in a Dynamo graph, and replace them."""
