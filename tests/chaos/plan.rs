//! What happens in a round. Every process works it out from the seed.

use fastrand::Rng;

pub const RANKS: usize = 4;
/// On both sides of each provider's limits for inline, injected, eager and segmented messages.
const SIZES: [usize; 12] = [
    0, 8, 100, 300, 1_300, 4_096, 5_000, 16_384, 17_000, 60_000, 140_000, 300_000,
];
pub const LONGEST_ACCESS: usize = 140_000;
pub const LONGEST_UNTAGGED: usize = 60_000;
/// More than a socket holds, so that a victim goes in the middle of it.
const HUGE: usize = 6 << 20;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Killed,
    StoppedThenKilled,
    StoppedThenResumed,
    DropsEndpoint,
}

#[derive(Debug)]
pub struct Round {
    pub seed: u64,
    pub victim: usize,
    pub fate: Fate,
    /// How far into the round the fate strikes, from 0 to 1.
    pub moment: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Message {
    pub tag: u64,
    pub len: usize,
    pub data: Option<u64>,
    pub is_delivered: bool,
    /// Its receive is posted late.
    pub is_early: bool,
    pub is_directed: bool,
}

/// What one rank does to another.
pub struct Traffic {
    pub messages: Vec<Message>,
    pub untagged_len: usize,
    pub read_len: usize,
    pub write_len: usize,
    pub atomics: u64,
}

impl Round {
    pub fn new(seed: u64) -> Self {
        let mut random = Rng::with_seed(seed);
        let fates = [
            Fate::Killed,
            Fate::Killed,
            Fate::DropsEndpoint,
            Fate::StoppedThenKilled,
            Fate::StoppedThenResumed,
        ];
        Self {
            seed,
            victim: random.usize(..RANKS),
            fate: fates[seed as usize % fates.len()],
            moment: random.f64(),
        }
    }

    pub fn traffic(&self, from: usize, to: usize) -> Traffic {
        let pair = (self.seed << 8) | (from * RANKS + to) as u64;
        let mut random = Rng::with_seed(pair);
        let mut messages = Vec::new();
        for number in 0..4 {
            let is_huge = from == self.victim && random.u8(..16) == 0;
            let len = if is_huge {
                HUGE
            } else {
                size(&mut random, usize::MAX)
            };
            messages.push(Message {
                tag: (pair << 8) | number,
                len,
                data: random.bool().then(|| random.u64(..1 << 32)),
                is_delivered: len > 0 && random.u8(..4) == 0,
                is_early: random.bool(),
                is_directed: random.bool(),
            });
        }
        Traffic {
            messages,
            untagged_len: size(&mut random, LONGEST_UNTAGGED),
            read_len: size(&mut random, LONGEST_ACCESS).max(1),
            write_len: size(&mut random, LONGEST_ACCESS).max(1),
            atomics: random.u64(1..4),
        }
    }
}

fn size(random: &mut Rng, longest: usize) -> usize {
    SIZES[random.usize(..SIZES.partition_point(|&size| size <= longest))]
}
