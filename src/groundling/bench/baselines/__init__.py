"""Reference methods that the benchmarks compare against."""
