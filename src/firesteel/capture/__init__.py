"""From Dynamo's graph, through AOTAutograd, to the plain graph that lowering takes."""
