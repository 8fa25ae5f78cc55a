"""How many jobs a stage may have."""

#: Without packing, or without a shared folder; and with both.
MOST_JOBS, MOST_PACKED = 50_000, 1_000_000
#: Up to so many, each job is in the result, XCom and the tab. Beyond, they have counts and the first failures.
MOST_LISTED = 50_000
