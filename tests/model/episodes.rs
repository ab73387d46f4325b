//! Random episodes, on providers as they are and as hardware would be.
//!
//! A seed fixes the choices. What has completed by each step is up to the provider, so a rerun can
//! differ.

use crate::{again, alone, alone_with_layer, capable, setting, world::World};
use fastrand::Rng;
use libfabric::*;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use support::*;

const EPISODE: u64 = 250;

#[derive(Clone, Copy)]
enum Weather {
    Calm,
    /// Modes, full queues and false completions, none of which may show.
    Hardware(Layer),
    /// That, and calls and operations that fail.
    Failing(Layer),
}

/// Not `stale`: a success that is read as its endpoint closes cannot be told from a true one.
const STRAYS: [&str; 7] = [
    "null",
    "null_error",
    "stale_error",
    "repeat",
    "replay",
    "repeat_error",
    "replay_error",
];

/// By seed: how many of the strays are injected, and whether claims and inboxes are used. libfabric
/// has a claim's receive use its peek's context, and a multi-receive buffer keep its own, so a copy
/// of an earlier entry for the one, or an error for the other, cannot be told from a true one.
const MIXES: [(usize, bool, bool); 3] = [(5, false, true), (3, true, true), (7, false, false)];

const FAILING: [&str; 12] = [
    "post",
    "fi_cq_read",
    "fi_cq_readerr",
    "fi_trywait",
    "fi_mr_regattr",
    "fi_mr_bind",
    "fi_mr_enable",
    "fi_av_insert",
    "fi_endpoint",
    "fi_enable",
    "fi_getname",
    "fi_setopt",
];

impl Weather {
    fn layer(self) -> Option<Layer> {
        match self {
            Self::Calm => None,
            Self::Hardware(layer) | Self::Failing(layer) => Some(layer),
        }
    }

    /// Sixteen episodes in a row make every combination of demands.
    fn begin(self, seed: u64, plain: &Info) -> Result<Info> {
        let more = if seed % 3 == 0 {
            Caps::SOURCE | Caps::MULTI_RECV
        } else {
            Caps::empty()
        };
        let Some(layer) = self.layer() else {
            return again(plain, more);
        };
        layer.set("reset", 1).set("seed", seed as i64);
        for (bit, demand) in ["mr_local", "mr_endpoint", "context2", "rx_cq_data"]
            .into_iter()
            .enumerate()
        {
            layer.set(&format!("demand.{demand}"), ((seed * 5) >> bit & 1) as i64);
        }
        if plain.provider() == "shm" {
            // Discovery asks for shm a second time, without this mode, which it has no use for.
            layer.set("demand.rx_cq_data", 0);
        }
        again(plain, more)
    }

    fn change(self, random: &mut Rng, strays: usize) {
        let Some(layer) = self.layer() else { return };
        match random.u8(..40) {
            0 => _ = layer.set("eagain.percent", [0, 0, 30, 90][random.usize(..4)]),
            1 => _ = layer.set("eagain.next", random.i64(1..50)),
            2..6 => {
                // A receive that immediate data took is posted again, so a copy of that entry would
                // be a true one. A stale context can be such a copy too.
                let kinds = if layer.get("demand.rx_cq_data") == 1 {
                    2
                } else {
                    strays
                };
                layer.set(
                    &format!("cq.{}", STRAYS[random.usize(..kinds)]),
                    random.i64(1..4),
                );
            }
            6..12 if matches!(self, Self::Failing(_)) => {
                let code = [
                    sys::FI_EIO,
                    sys::FI_ENOMEM,
                    sys::FI_ECONNRESET,
                    sys::FI_EINVAL,
                ][random.usize(..4)];
                match random.u8(..4) {
                    0 => layer.set("cq.fail", code.into()),
                    1 => layer.set("fail.post", code.into()),
                    _ => layer.set(
                        &format!("fail.{}", FAILING[random.usize(..FAILING.len())]),
                        code.into(),
                    ),
                };
            }
            _ => {}
        }
    }
}

fn open_objects(layer: Layer) -> [(&'static str, i64); 6] {
    ["ep", "mr", "cq", "av", "domain", "fabric"]
        .map(|kind| (kind, layer.get(&format!("open.{kind}"))))
}

/// Counts the objects that libfabric would not close, which only the log tells of.
struct Refusals(AtomicUsize);

static REFUSALS: Refusals = Refusals(AtomicUsize::new(0));

impl Refusals {
    fn count(&self) -> usize {
        self.0.load(Relaxed)
    }
}

impl log::Log for Refusals {
    fn enabled(&self, _: &log::Metadata<'_>) -> bool {
        true
    }

    fn log(&self, record: &log::Record<'_>) {
        eprintln!("{}", record.args());
        self.0.fetch_add(
            record.args().to_string().contains("would not close").into(),
            Relaxed,
        );
    }

    fn flush(&self) {}
}

fn episode<M: Threading>(info: &Info, seed: u64, weather: Weather) -> Result<crate::ending::Tally> {
    let mut world = World::<M>::new(info, seed, matches!(weather, Weather::Failing(_)))?;
    let (strays, may_claim, may_use_inbox) = weather
        .layer()
        .map_or((0, true, true), |_| MIXES[seed as usize % 3]);
    world.may_claim = may_claim;
    world.may_use_inbox = may_use_inbox;
    let mut random = Rng::with_seed(!seed);
    for _ in 0..EPISODE {
        weather.change(&mut random, strays);
        world.step();
    }
    Ok(world.end(weather.layer().is_some()))
}

fn run(weather: Weather) -> TestResult {
    let first = setting("MODEL_SEED", 1);
    let episodes = setting("MODEL_STEPS", 4 * EPISODE).div_ceil(EPISODE);
    log::set_logger(&REFUSALS).expect("the process is this test's");
    log::set_max_level(log::LevelFilter::Debug);
    for provider in &capable() {
        let mut buffers = 0;
        let mut messages = 0;
        let mut forgotten = 0;
        let mut lingering = 0;
        for seed in first..first + episodes {
            // Before the episode, since a crash gives no chance afterwards.
            eprintln!(
                "TEST_PROVIDERS='{}' MODEL_SEED={seed} MODEL_STEPS={EPISODE}",
                provider.provider()
            );
            let info = &weather.begin(seed, provider)?;
            let open = weather.layer().map(open_objects);
            let refusals = REFUSALS.count();
            let is_shared = seed.count_ones() % 2 == 0;
            let tally = if is_shared {
                episode::<Shared>(info, seed, weather)
            } else {
                episode::<Local>(info, seed, weather)
            }?;
            if let Some(layer) = weather.layer() {
                assert_eq!(layer.get("violations"), 0);
                assert!(layer.get("faults") > 0, "the layer did nothing");
                if tally.is_tidy && REFUSALS.count() == refusals {
                    let more = open_objects(layer)
                        .into_iter()
                        .zip(open.into_iter().flatten())
                        .find(|(now, was)| now > was);
                    assert_eq!(more, None, "objects stay open");
                }
            }
            buffers += tally.buffers;
            messages += tally.messages;
            forgotten += tally.forgotten;
            lingering += tally.lingering;
        }
        println!(
            "{}: {} steps, {messages} messages checked, {buffers} buffers, {forgotten} forgotten, {lingering} lingering, \
             {} objects that would not close",
            provider.provider(),
            episodes * EPISODE,
            REFUSALS.0.swap(0, Relaxed)
        );
        assert!(messages > 0 || episodes < 4, "no message got through");
    }
    Ok(())
}

#[test]
fn careless_use_breaks_nothing() {
    alone(|| run(Weather::Calm));
}

#[test]
fn the_ways_of_hardware_do_not_show() {
    alone_with_layer(|layer| run(Weather::Hardware(layer)));
}

#[test]
fn failing_calls_break_nothing() {
    alone_with_layer(|layer| run(Weather::Failing(layer)));
}
