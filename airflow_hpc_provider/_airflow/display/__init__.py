"""A task's log, its XComs and the data of its tab."""
