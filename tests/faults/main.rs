//! Faults between hosts. Each host is a network namespace that the test makes, and none has a way
//! out.
//!
//! This host talks to two others through one endpoint. One of them suffers the fault, and the other
//! must not notice.

mod echo;
mod network;

use echo::Conversation;
use libfabric::ErrorKind;
use network::{Filter, Host, in_own_network};
use std::{
    process::Command,
    time::{Duration, Instant},
};
use support::{TestResult, assert_contains};

const PROVIDERS: [&str; 2] = ["tcp", "sockets"];
/// For operations that are not expected to complete.
const DEADLINE: Duration = Duration::from_millis(100);
/// By how much an overloaded machine may miss one.
const SLACK: Duration = Duration::from_secs(5);

struct Scene {
    victim: Host,
    with_victim: Conversation,
    with_bystander: Conversation,
}

/// Runs `test` on each provider, once both other hosts have answered.
fn between_hosts(test: impl Fn(&mut Scene) -> TestResult) {
    in_own_network(|| {
        if let Some(host) = network::join()? {
            return echo::serve(host);
        }
        network::add_switch()?;
        for (provider, number) in PROVIDERS.into_iter().zip((2..).step_by(2)) {
            println!("on {provider}");
            let mut victim = Host::start(number, provider)?;
            let mut bystander = Host::start(number + 1, provider)?;
            [&mut victim, &mut bystander]
                .into_iter()
                .try_for_each(Host::plug_in)?;
            let endpoint = echo::endpoint(provider, network::THIS_HOST)?;
            let mut scene = Scene {
                with_victim: Conversation::open(&endpoint, &mut victim)?,
                with_bystander: Conversation::open(&endpoint, &mut bystander)?,
                victim,
            };
            test(&mut scene)?;
            scene.with_bystander.chat(3)?;
            scene.with_bystander.assert_nothing_more()?;
        }
        Ok(())
    });
}

impl Scene {
    /// Leaves a large answer partly received, and more messages behind it in both directions.
    fn stall_in_mid_transfer(&mut self) -> Result<Filter, Box<dyn std::error::Error>> {
        let filter = Filter::on_this_host(&self.victim, "quota over 200 kbytes")?;
        (0..3).try_for_each(|_| self.with_victim.say(echo::LARGE))?;
        filter.await_drops(|| assert!(!self.with_victim.has_answer(Duration::from_millis(10))))?;
        Ok(filter)
    }

    /// While the victim is out of reach, a wait on it ends on time, and the bystander answers.
    fn assert_only_the_victim_is_silent(&mut self) -> TestResult {
        let error = on_time(|| self.with_victim.say_within(DEADLINE))
            .expect_err("the victim cannot have it");
        assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
        self.with_bystander.chat(6)
    }

    /// Every answer comes, intact, in order and once, and the conversation goes on.
    fn assert_nothing_was_lost(&mut self) -> TestResult {
        self.with_victim.chat(3)?;
        self.with_victim.assert_nothing_more()
    }
}

fn on_time<T>(wait: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let outcome = wait();
    assert!(
        start.elapsed() < DEADLINE + SLACK,
        "a deadline of {DEADLINE:?} took {:?}",
        start.elapsed()
    );
    outcome
}

#[test]
fn a_peer_killed_in_mid_transfer() {
    between_hosts(|scene| {
        let filter = scene.stall_in_mid_transfer()?;
        scene.victim.signal("KILL")?;
        filter.remove()?;
        // Its kernel may still send what it holds, which is less than one message.
        while let Some(answer) = on_time(|| scene.with_victim.hear_within(DEADLINE)) {
            println!(
                "answer: {}",
                answer.expect_err("the victim never sent all of it")
            );
        }
        println!(
            "a later message: {}",
            on_time(|| scene.with_victim.say_within(DEADLINE)).expect_err("it is dead")
        );
        scene.with_bystander.chat(6)
    });
}

#[test]
fn a_peer_stopped_and_continued() {
    between_hosts(|scene| {
        let filter = scene.stall_in_mid_transfer()?;
        scene.victim.signal("STOP")?;
        filter.remove()?;
        scene.assert_only_the_victim_is_silent()?;
        scene.victim.signal("CONT")?;
        scene.assert_nothing_was_lost()
    });
}

#[test]
fn a_partition_that_heals() {
    between_hosts(|scene| {
        let filters = [
            scene.stall_in_mid_transfer()?,
            Filter::on(&scene.victim, "")?,
        ];
        scene.assert_only_the_victim_is_silent()?;
        assert!(!scene.with_victim.has_answer(DEADLINE));
        filters.into_iter().try_for_each(Filter::remove)?;
        scene.assert_nothing_was_lost()
    });
}

#[test]
fn one_packet_in_twenty_lost() {
    between_hosts(|scene| {
        let loss = "numgen random mod 100 < 5";
        let filters = [
            Filter::on_this_host(&scene.victim, loss)?,
            Filter::on(&scene.victim, loss)?,
        ];
        scene.with_victim.chat(18)?;
        scene.with_bystander.chat(3)?;
        for filter in filters {
            assert!(filter.drops()? > 0, "a thousand packets went each way");
            filter.remove()?;
        }
        scene.assert_nothing_was_lost()
    });
}

/// Loopback has no checksums, so TCP delivers what the filter changes.
#[test]
fn perf_finds_a_changed_byte() {
    in_own_network(|| {
        network::corrupt_long_packets()?;
        for mode in ["message", "write", "read"] {
            let arguments =
                format!("perf latency --loopback -p tcp -s 4k -n 3 --verify --timeout 5 -m {mode}");
            let output = Command::new(env!("CARGO_BIN_EXE_ofi"))
                .args(arguments.split(' '))
                .output()?;
            assert_eq!(output.status.code(), Some(1));
            assert_contains(
                String::from_utf8(output.stderr)?,
                "of a message of 4096 bytes from rank",
            );
        }
        Ok(())
    });
}
