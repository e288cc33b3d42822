"""Convert, verify a bundle, inspect, generate. Importing the package loads none of them, so the API can use a part."""
