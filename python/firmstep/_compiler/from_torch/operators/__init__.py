"""The rule for each of torch's operators. docs/operators.md shows how to add one."""
