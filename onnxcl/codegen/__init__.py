"""Turns a fused group of nodes into OpenCL C: picks a template and a tile, and fills in the loads and stores."""
