//! Who moves what to whom in one round, as one rank sees it.

use super::Mode;

/// One message, between a slot of this rank's and a slot of another's.
#[derive(Clone, Copy)]
pub struct Flow {
    pub rank: usize,
    pub slot: usize,
    pub their_slot: usize,
    pub len: usize,
}

#[derive(Default)]
pub struct Pattern {
    pub outgoing: Vec<Flow>,
    pub incoming: Vec<Flow>,
    /// The ranks at the other ends, each once.
    pub partners: Vec<usize>,
    /// This rank only answers, or is only a target, so its times mean nothing.
    pub is_passive: bool,
    /// How many of the times to report a round holds: two for a round trip, or one for each message
    /// of a window.
    pub laps: usize,
    /// The messages that this rank accounts for in the totals.
    pub messages: usize,
}

impl Pattern {
    /// The first half of the ranks with the second, which are on different hosts as launchers
    /// usually place them. An odd rank out does nothing.
    pub fn halves(rank: usize, size: usize, len: usize, window: Option<usize>, mode: Mode) -> Self {
        match size / 2 {
            half if rank < half => Self::pair(rank, rank + half, len, window, mode),
            half if rank < 2 * half => Self::pair(rank, rank - half, len, window, mode),
            _ => Self {
                is_passive: true,
                ..Self::default()
            },
        }
    }

    /// The lower rank leads. Messages are answered: a single one in kind, and a window by an empty
    /// one.
    pub fn pair(rank: usize, other: usize, len: usize, window: Option<usize>, mode: Mode) -> Self {
        let flow = |slot, len| Flow {
            rank: other,
            slot,
            their_slot: slot,
            len,
        };
        let data: Vec<_> = (0..window.unwrap_or(1))
            .map(|slot| flow(slot, len))
            .collect();
        let (answer, laps) = match (mode, window) {
            (Mode::Message, None) => (vec![flow(0, len)], 2),
            (Mode::Message, Some(_)) => (vec![flow(0, 0)], data.len()),
            _ => (Vec::new(), data.len()),
        };
        let leads = rank < other;
        let (outgoing, incoming) = if leads == (mode == Mode::Read) {
            (answer, data)
        } else {
            (data, answer)
        };
        Self {
            outgoing,
            incoming,
            partners: vec![other],
            is_passive: !leads,
            laps,
            messages: laps,
        }
    }

    /// Each rank starts with the next one, so that none is everybody's first.
    pub fn all_to_all(rank: usize, size: usize, len: usize) -> Self {
        let partners: Vec<_> = (rank + 1..size).chain(0..rank).collect();
        let flows: Vec<_> = partners
            .iter()
            .map(|&other| Flow {
                rank: other,
                slot: other,
                their_slot: rank,
                len,
            })
            .collect();
        Self {
            outgoing: flows.clone(),
            incoming: flows,
            is_passive: false,
            laps: 1,
            messages: size - 1,
            partners,
        }
    }
}
