//! shm's files, and the places that its peers take.

use crate::fixtures::*;
use libfabric::*;
use std::{
    fs,
    path::PathBuf,
    time::{Duration, Instant},
};
use support::*;

const PROMISED: Duration = Duration::from_secs(5);
/// More than the 256 places of an address vector.
const MANY: usize = 270;

fn file_of(address: &Address) -> PathBuf {
    let name = String::from_utf8_lossy(address.as_raw_bytes());
    PathBuf::from("/dev/shm").join(
        name.trim_end_matches('\0')
            .rsplit("://")
            .next()
            .expect("it has a part"),
    )
}

/// A name that no other test has, and whose file goes with it.
struct Name(String);

impl Name {
    fn new(purpose: &str) -> Self {
        Self(format!("{purpose}-{}", std::process::id()))
    }
}

impl Drop for Name {
    fn drop(&mut self) {
        let _ = fs::remove_file(format!("/dev/shm/{}", self.0));
    }
}

/// Runs `server` here. Another process opens an endpoint for each of `MANY` clients in turn, and
/// runs `client` on it.
fn serve_many(
    provider: &str,
    server: impl Fn(&Endpoint, &Address, u64) -> TestResult,
    client: impl Fn(&Endpoint, Peer, u64) -> TestResult,
) -> TestResult {
    let first = |info: &Info, link: &mut Link| {
        let us = Endpoint::open(&Domain::open(info)?)?;
        link.send(&us.address()?.to_bytes())?;
        for number in 0..MANY as u64 {
            server(&us, &Address::from_bytes(&link.receive()?)?, number)?;
            link.meet()?;
        }
        // The provider's mappings of files that have gone would keep their memory.
        let maps = fs::read_to_string("/proc/self/maps")?;
        let theirs = format!("/dev/shm/{}:", link.child_id().expect("it is the parent"));
        let kept = maps.lines().filter(|line| line.contains(&theirs)).count();
        assert!(kept < 50, "{kept} files of closed clients are still mapped");
        Ok(())
    };
    let second = |info: &Info, link: &mut Link| {
        let domain = Domain::open(info)?;
        let server = Address::from_bytes(&link.receive()?)?;
        for number in 0..MANY as u64 {
            let us = Endpoint::open(&domain)?;
            link.send(&us.address()?.to_bytes())?;
            client(&us, us.insert(&server)?, number)?;
            link.meet()?;
        }
        Ok(())
    };
    two_processes(
        &[provider],
        Caps::TAGGED | Caps::SOURCE | Caps::DIRECTED_RECV,
        first,
        second,
    );
    Ok(())
}

cases! {
    /// Nor does it leave a mapping behind, whichever of them closes first.
    #[on(shm)]
    fn a_neighbour_is_not_mapped_again(provider: &str) -> TestResult {
        let mappings = |address: &Address| {
            let maps = fs::read_to_string("/proc/self/maps").expect("Linux has it");
            maps.split_whitespace().filter(|word| file_of(address).as_os_str() == *word).count()
        };
        for closes_first in 0..2 {
            let mut both = vec![open(provider, Caps::empty())?, open(provider, Caps::empty())?];
            let addresses = [both[0].address()?, both[1].address()?];
            let alone = addresses.each_ref().map(mappings);
            let receive = both[1].recv(vec![0u8; 8]).tag(1).post()?;
            let moving = both[1].domain().progress_thread()?;
            both[0].send(both[0].insert(&addresses[1])?, pattern(8, 1)).tag(1).wait()?;
            assert_eq!(receive.wait_timeout(LONG)?.message(), pattern(8, 1));
            assert_eq!(addresses.each_ref().map(mappings), alone);
            drop(moving);
            drop(both.remove(closes_first));
            poll(&both[0], SOON)?;
            drop(both);
            assert_eq!(addresses.each_ref().map(mappings), [0, 0]);
        }
        Ok(())
    }

    #[on(shm)]
    fn client_after_client(provider: &str) -> TestResult {
        let server = |us: &Endpoint, address: &Address, number| {
            let client = us.insert(address)?;
            let request = us.recv(vec![0u8; 8]).tag(number).source(client).post()?.wait_timeout(LONG)?;
            assert_eq!((request.source(), request.message()), (Some(client), &pattern(8, number as u8)[..]));
            us.send(client, pattern(10_000, number as u8)).tag(number).post()?.wait_timeout(LONG)?;
            Ok(us.address_vector().remove(client)?)
        };
        serve_many(provider, server, |us, server, number| {
            let answer = us.recv(vec![0u8; 10_000]).tag(number).post()?;
            us.send(server, pattern(8, number as u8)).tag(number).post()?.wait_timeout(LONG)?;
            assert!(answer.wait_timeout(LONG)?.message() == pattern(10_000, number as u8));
            Ok(())
        })
    }

    #[on(shm)]
    fn clients_that_were_never_inserted_give_their_places_back(provider: &str) -> TestResult {
        let server = |us: &Endpoint, _: &Address, number| {
            let request = us.recv(vec![0u8; 8]).tag(number).post()?.wait_timeout(LONG)?;
            assert_eq!((request.source(), request.message()), (None, &pattern(8, number as u8)[..]));
            Ok(())
        };
        serve_many(provider, server, |us, server, number| {
            us.send(server, pattern(8, number as u8)).tag(number).post()?.wait_timeout(LONG)?;
            Ok(())
        })
    }

    /// Its place goes to no later client, who would be named as the source.
    #[on(shm)]
    fn the_early_message_of_a_removed_client_stays_its_own(provider: &str) -> TestResult {
        const LATE: u64 = 1000;
        let server = |us: &Endpoint, address: &Address, number| {
            let client = us.insert(address)?;
            let thief = us.recv(vec![0u8; 8]).tag(LATE).source(client);
            let thief = (number > 0).then(|| thief.post()).transpose()?;
            us.recv(vec![0u8; 8]).tag(number).post()?.wait_timeout(LONG)?;
            assert!(thief.is_none_or(|thief| !thief.done_within(Duration::ZERO)), "client {number} was given it");
            if number + 1 == MANY as u64 {
                let late = us.recv(vec![0u8; 8]).tag(LATE).post()?.wait_timeout(LONG)?;
                assert_eq!((late.source(), late.message()), (None, &pattern(8, 9)[..]));
            }
            Ok(us.address_vector().remove(client)?)
        };
        serve_many(provider, server, |us, server, number| {
            if number == 0 {
                us.send(server, pattern(8, 9)).tag(LATE).post()?.wait_timeout(LONG)?;
            }
            us.send(server, pattern(8, 0)).tag(number).post()?.wait_timeout(LONG)?;
            Ok(())
        })
    }

    #[on(shm)]
    fn a_stranger_is_not_taken_for_a_peer(provider: &str) -> TestResult {
        let [us, friend, stranger] = endpoints(provider, Caps::DIRECTED_RECV | Caps::SOURCE)?;
        let to_friend = us.insert(&friend.address()?)?;
        let [friends_way, strangers_way] = [friend.insert(&us.address()?)?, stranger.insert(&us.address()?)?];
        // Until the queue has wrapped around, with the friend as the source of each entry.
        for _ in 0..3000 {
            exchange(&friend, friends_way, &us, 8, 0)?;
        }
        let before = us.recv(vec![0u8; 8]).tag(1).source(to_friend).post()?;
        stranger.send(strangers_way, pattern(8, 1)).tag(1).post()?.wait_timeout(LONG)?;
        assert!(!before.done_within(SHORT), "a receive that was waiting took it");
        let after = us.recv(vec![0u8; 8]).tag(1).source(to_friend).post()?;
        assert!(!after.done_within(SHORT), "a later receive took it");
        assert_eq!(us.recv(vec![0u8; 8]).tag(1).post()?.wait_timeout(LONG)?.source(), None);

        // What it sent as a stranger is its own once it is a peer.
        stranger.send(strangers_way, pattern(8, 2)).tag(2).post()?.wait_timeout(LONG)?;
        poll(&us, SHORT)?;
        let known = us.insert(&stranger.address()?)?;
        assert_eq!(us.recv(vec![0u8; 8]).tag(2).source(known).post()?.wait_timeout(LONG)?.source(), Some(known));
        Ok(())
    }

    /// Its greeting is read only after it has gone, with or without its file.
    #[on(shm)]
    fn a_peer_that_goes_during_first_contact_harms_nobody(provider: &str) -> TestResult {
        for ending in ["killed", "killed and cleared", "closed"] {
            let us = open(provider, Caps::empty())?;
            let mut doomed = Other::start(&us)?;
            doomed.send(8, 5)?;
            std::thread::sleep(SOON);
            let _remains = match ending {
                "killed" => Some(doomed).map(|mut doomed| (doomed.kill(), doomed)),
                "closed" => doomed.finish().map(|()| None)?,
                _ => Some(doomed).and(None),
            };
            poll(&us, SHORT)?;
            let healthy = Other::start(&us)?;
            Other::call(&us, us.insert(&healthy.address)?, 100_000)?;
        }
        Ok(())
    }

    #[on(shm)]
    fn a_peer_that_closes_is_unreachable(provider: &str) -> TestResult {
        let us = open(provider, Caps::DIRECTED_RECV)?;
        let other = Other::start(&us)?;
        let peer = us.insert(&other.address)?;
        Other::call(&us, peer, 8)?;
        other.finish()?;
        let receive = us.recv(vec![0u8; 8]).tag(5).source(peer).post()?;
        assert_fails(receive.wait_timeout(PROMISED), ErrorKind::Unreachable, "has closed");
        // Once that is known, even a send that needs no answer fails.
        let send = us.send(peer, vec![0u8; 8]).tag(5).post().and_then(|op| op.wait_timeout(PROMISED));
        assert_fails(send, ErrorKind::Unreachable, "has closed");
        Ok(())
    }

    /// As it does in a version whose layout is not known, and with XPMEM, which this host need not
    /// have.
    #[on(shm)]
    fn a_peer_is_watched_where_the_provider_keeps_its_table(provider: &str) -> TestResult {
        isolated_under(&[], &[("FI_SHM_USE_XPMEM", "1")], || {
            let us = open(provider, Caps::DIRECTED_RECV)?;
            let mut other = Other::start(&us)?;
            let receive = us.recv(vec![0u8; 8]).tag(5).source(us.insert(&other.address)?).post()?;
            assert!(!receive.done_within(Duration::from_millis(900)), "it was failed while it lived");
            other.kill();
            assert_fails(receive.wait_timeout(PROMISED), ErrorKind::Unreachable, "has ended");
            Ok(())
        });
        Ok(())
    }

    /// Until its parent waits for it, it still has its id.
    #[on(shm)]
    fn a_zombie_is_unreachable(provider: &str) -> TestResult {
        let us = open(provider, Caps::DIRECTED_RECV)?;
        let other = Other::start(&us)?;
        let receive = us.recv(vec![0u8; 8]).tag(5).source(us.insert(&other.address)?).post()?;
        nix::sys::signal::kill(nix::unistd::Pid::from_raw(other.id() as i32), nix::sys::signal::SIGKILL)?;
        assert_fails(receive.wait_timeout(PROMISED), ErrorKind::Unreachable, "has ended");
        Ok(())
    }

    #[on(shm)]
    fn a_server_that_restarts_under_its_name_is_reached_again(provider: &str) -> TestResult {
        let (us, name) = (open(provider, Caps::DIRECTED_RECV)?, Name::new("restarting"));
        let mut server = Other::start_at(&us, &name.0, "1")?;
        let _file = Name(file_of(&server.address).file_name().expect("it has one").to_string_lossy().into());
        let peer = us.insert(&server.address)?;
        for is_noticed in [true, false] {
            Other::call(&us, peer, 8)?;
            server.kill();
            if is_noticed {
                let receive = us.recv(vec![0u8; 8]).tag(5).source(peer).post()?;
                assert_fails(receive.wait_timeout(PROMISED), ErrorKind::Unreachable, "");
            }
            server = Other::start_at(&us, &name.0, "1")?;
            server.send(8, 7)?;
            us.recv(vec![0u8; 8]).tag(7).source(peer).post()?.wait_timeout(LONG)?;
        }
        Other::call(&us, peer, 100_000)
    }

    /// In a container, each run has the same id, and may share `/dev/shm` with others.
    #[on(shm)]
    fn files_under_our_names_make_no_endpoint_fail(provider: &str) -> TestResult {
        isolated(|| {
            let first = open(provider, Caps::empty())?;
            let own = file_of(&first.address()?).to_string_lossy().into_owned();
            let (stem, number) = own.rsplit_once(':').expect("the name ends in a number");
            let next = |step| Ok::<_, Box<dyn std::error::Error>>(format!("{stem}:{}", number.parse::<u32>()? + step));
            // One that was killed as it began its file, one that was killed later, and something
            // else altogether.
            let leftovers = [(next(1)?, Vec::new()), (next(2)?, fs::read(&own)?), (next(3)?, b"foreign".to_vec())];
            leftovers.iter().try_for_each(|(path, bytes)| fs::write(path, bytes))?;
            let opened: Result<Vec<_>> = leftovers.iter().map(|_| Endpoint::open(first.domain())).collect();
            let foreign = fs::read(next(3)?);
            leftovers.iter().for_each(|(path, _)| drop(fs::remove_file(path)));
            for endpoint in opened? {
                exchange(&first, first.insert(&endpoint.address()?)?, &endpoint, 100_000, 1)?;
            }
            assert_eq!(foreign?, b"foreign");
            Ok(())
        });
        Ok(())
    }

    #[on(shm)]
    fn the_name_of_a_live_endpoint_is_refused(provider: &str) -> TestResult {
        let (us, name) = (open(provider, Caps::empty())?, Name::new("taken"));
        let owner = Other::start_at(&us, &name.0, "1")?;
        owner.stop()?;
        let domain = Domain::open(&hints(provider).caps(Caps::TAGGED).source(&name.0, "1").first()?)?;
        let start = Instant::now();
        assert_fails(Endpoint::open(&domain), ErrorKind::InvalidInput, "exists");
        assert!(start.elapsed() < PROMISED);
        owner.resume()?;
        Other::call(&us, us.insert(&owner.address)?, 8)?;
        owner.finish()
    }
}
