"""One pass in each file. A pass rewrites a GraphModule in place, and says whether it did."""
