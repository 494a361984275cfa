"""Every threshold of the policies and the autoscaler, with what it trades.

A name ends in its unit. A SHARE is a fraction of one, and a FACTOR multiplies the quantity that its
comment names. Each formula is in the docstring of the function that uses the threshold.
"""

# -- Default targets: looser ones admit more load, and let each user wait longer.
# A target is this many times the idle latency, but never tighter than a person would notice.
TTFT_SLOWDOWN_FACTOR, MIN_TTFT_SECONDS = 4.5, 1.0
GAP_SLOWDOWN_FACTOR, MIN_GAP_SECONDS = 4.0, 0.05
SHORT_PROMPT_TOKENS = 128  # Shorter prompts get this one's target, as overheads rule their time.
STEP_BUDGET_SHARE = 0.9  # Steps aim at this much of the gap target. The rest absorbs errors.

# -- One rank's load
MIN_PREFILL_SHARE = 0.1  # A rank full of streams still prefills this much of the time, but slowly.
COMING_STREAM_SHARE = 0.5  # Streams not yet handed off count this much, as others will end first.

# -- The fleet's load: longer memories are steadier, and follow a change later.
ARRIVAL_WINDOW_TTFTS = 3  # Admission counts the arrivals of this many TTFT targets.
MAX_WINDOW_REQUESTS = 8192  # More would measure a fast fleet better, but each tick sorts them.
# The mean answer length starts at this guess, and each answer moves it by this share.
INITIAL_OUTPUT_TOKENS, OUTPUT_SMOOTHING_SHARE = 128.0, 0.01
# Load is sustained at this share of capacity over this time. Lower gives up on handoffs sooner.
SUSTAINED_LOAD_SHARE, SUSTAINED_SECONDS = 0.25, 20.0
SUSTAINED_IDLE_SECONDS = 5.0  # An idle spell this long ends it. Shorter flaps between bursts.
MIN_SUSTAINED_RANKS = 4  # A smaller fleet has too few choices to gain from ignoring roles.
USE_SMOOTHING_SECONDS = 3.0  # Roles and the autoscaler average the use of ranks over this time.

# -- Placement
# A large pool is sampled: these many at random, and these many holders of the prompt's prefix.
SAMPLED_RANKS, SAMPLED_HOLDER_RANKS = 6, 3  # More find a better rank, and slow every placement.
KV_PROMISE_SHARE = 0.9  # Streams are promised this much of a pool. More risks preemption later.
WORST_STEP_FACTOR = 1.07  # If no stream ends, steps may reach this times the budget. More is late.
# A decode rank also gets the prompt if it is better by this factor and this many bare steps.
# Less cuts the TTFT, and disturbs more streams.
DECODE_RANK_PENALTY_FACTOR, DECODE_RANK_PENALTY_STEPS = 1.3, 2
CHEAP_MIXING_SHARE = 0.15  # Up to this much of a rank's time is given up to avoid handoffs.
# A pool is full if queues pass this share of a short prompt's TTFT target, or streams fill this
# share of a rank. Lower spreads a burst over every rank sooner, and mixes the phases more often.
LONG_QUEUE_SHARE, FULL_DECODE_SHARE = 0.25, 0.5
# Among packed streams, a prompt's smallest chunk may take this much of the step budget, and its
# wait this much of the time to its deadline. More uses spare time, and leaves streams less room.
PACKED_CHUNK_SHARE, PACKED_WAIT_SHARE = 0.2, 0.6
SPARE_PACKED_RANKS = 4  # These take streams if the packed ranks fill up between two ticks.
# An answer that is limited to this length is not packed, since joining a full rank takes up to two
# steps, a tenth of such an answer. Higher ends more answers sooner, and frees fewer ranks.
UNPACKED_OUTPUT_TOKENS = 20

# -- Admission
LOOKAHEAD_REQUESTS = 8  # This many are tried on a tick, as pins differ. Each costs a placement.
RETRY_SECONDS = 0.02  # Tries between ticks are this far apart. Shorter costs the router more CPU.
OVERDUE_SECONDS = 60.0  # A late request yields until it is this old. Longer favours those in time.
# A waiting request is passed by at most this many times its own work, if it is overdue, or if its
# tenant is owed a turn. Higher serves more requests in time, and lengthens the worst wait.
OVERDUE_PASS_FACTOR, FAIR_PASS_FACTOR = 16, 2
# A request needs slack once smaller ones ask for this share of the prefill time, and an idle fleet
# when they ask for this much more. Lower serves more small requests in time, and fewer large ones.
CROWDING_SHARE, CROWDING_RANGE_SHARE = 1.05, 0.25
# A wrong start of a large request costs many small ones, so each doubling of size counts as load.
DOUBLING_SHARE, MAX_DOUBLINGS = 0.125, 3
IDLE_FLEET_SHARE = 0.6  # Below this decode fullness, a rank with no prompt takes one of any size.
# A late request starts only below this load of smaller ones, this queue, and this much of the step
# budget. Higher shortens its wait, and makes more of the others late.
LATE_CROWDING_SHARE, LATE_BACKLOG_CHUNKS, LATE_STEP_SHARE = 0.6, 2, 0.5
QUIET_SECONDS = 1.0  # After this long with no arrival, late requests may fill the whole step.

# -- Roles: a narrower band or shorter waits follow the load more closely, and flap more.
# The decode pool gains ranks above this use, and gives up those that leave it below this one.
DECODE_GAIN_SHARE, DECODE_YIELD_SHARE = 0.9, 0.7
PREFILL_BUSY_SHARE = 0.5  # The prefill pool wants ranks when this share of its own have a queue.
ROLE_DWELL_SECONDS, ROLE_REVERSAL_SECONDS = 2.0, 10.0  # Moves are this far apart; reversals, this.

# -- The autoscaler: lower shares and longer delays keep more headroom, and pay for more idle ranks.
# A pool grows above the first use, to the second, and shrinks if it would stay below the third.
GROW_ABOVE_SHARE, GROW_TO_SHARE, SHRINK_BELOW_SHARE = 0.85, 0.7, 0.5
# It also grows if requests wait in the router this much of the time, and this much bars shrinking.
OFTEN_QUEUED_SHARE, SELDOM_QUEUED_SHARE = 0.5, 0.05
SETTLE_SECONDS = 2 * USE_SMOOTHING_SECONDS  # The averages need this long to reflect a change.
CANCEL_SECONDS = 30.0  # After this much calm, a group that has yet to come up is given up.
SHRINK_SECONDS = 120.0  # A group must be spare for this long, since it is slow to come back.
