"""The layout, in int64 words, of what `program.py` writes and `runner.py` reads."""

LINE = 16  # words between counters, so that no two share a pair of cache lines

# The mailbox: jobs posted so far, the open job's address, and the workers inside it.
POSTED, JOB, HELPERS = 0, 1, LINE

# A job.
TABLE, COUNTERS, THREADS, FIRST_STEP, END_STEP, FAILED_STEP = range(6)

# The table opens with a record for each step: its number of tasks, where its tasks' first rows are
# listed, where its calls are, and their number.
STEP_WORDS = 4

# A call: the function, its number of argument words, how many of them vary by row, and where the
# rows are. Then come the words, each word's shift per thread, and which words vary. A row is a flag
# that says whether to call, then the amounts to add to the words that vary.
CALL_WORDS = 4
MOST_WORDS = 96
