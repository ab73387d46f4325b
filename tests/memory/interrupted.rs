//! Letting go of memory, or of an endpoint, in the middle of a large transfer between two
//! processes.

use crate::*;
use std::time::Instant;

const LEN: usize = 32 << 20;
const DATA: u8 = 1;
/// What memory holds once it has been put to another use.
const REUSED: u8 = 0xee;

type Fallible<T> = Result<T, Box<dyn std::error::Error>>;

/// A domain in which nothing moves unless it is polled.
fn manual(info: &Info) -> Result<Domain> {
    match info.provider() {
        "sockets" => Domain::open(
            &hints("sockets")
                .caps(info.caps())
                .data_progress(ProgressModel::Manual)
                .first()?,
        ),
        _ => Domain::open(info),
    }
}

/// Opens an endpoint and a region of `memory`, and lets the initiator connect.
fn serve(domain: &Domain, link: &mut Link, memory: Memory) -> Fallible<(Endpoint, MemoryRegion)> {
    let endpoint = Endpoint::open(domain)?;
    let region = MemoryRegion::new(&endpoint, &memory, BOTH)?;
    link.introduce(&endpoint)?;
    link.send(&region.remote().to_bytes())?;
    link.meet_while_polling(domain)?;
    link.meet()?;
    Ok((endpoint, region))
}

fn connect(domain: &Domain, link: &mut Link) -> Fallible<(Endpoint, Peer, RemoteRegion)> {
    let endpoint = Endpoint::open(domain)?;
    let peer = link.introduce(&endpoint)?;
    let remote = RemoteRegion::from_bytes(&link.receive()?)?;
    endpoint
        .read(peer, vec![0], &remote)
        .post()?
        .wait_timeout(LONG)?;
    link.meet()?;
    link.meet()?;
    Ok((endpoint, peer, remote))
}

/// The processes poll in turns, until the one that holds the `destination` sees the first byte but
/// not the last.
fn stop_halfway(domain: &Domain, link: &mut Link, destination: Option<&Memory>) -> TestResult {
    let start = Instant::now();
    let Some(memory) = destination else {
        while link.receive()?.is_empty() {
            domain.progress()?;
            link.send(&[])?;
        }
        return Ok(());
    };
    while memory.to_vec(..1)? != [DATA] {
        assert!(start.elapsed() < LONG, "the transfer never began");
        link.meet()?;
        domain.progress()?;
    }
    assert_eq!(
        memory.to_vec(LEN - 1..)?,
        [0],
        "the transfer is already over"
    );
    Ok(link.send(b"stop")?)
}

#[test]
fn dropping_a_region_in_the_middle_of_a_transfer_harms_nothing() {
    const CASES: [(&str, bool); 3] = [("mapped", false), ("vec", false), ("vec", true)];
    let target = |info: &Info, link: &mut Link| {
        for (kind, is_read) in CASES {
            let domain = manual(info)?;
            let allocate = |value| match kind {
                "mapped" => Memory::zeroed(LEN),
                _ => Ok(Memory::from_vec(vec![value; LEN])),
            };
            let (_endpoint, region) =
                serve(&domain, link, allocate(if is_read { DATA } else { 0 })?)?;
            stop_halfway(&domain, link, Some(region.memory()).filter(|_| !is_read))?;
            drop(region);
            // If the addresses were free, this would get them.
            let successor = allocate(REUSED)?;
            link.meet()?;
            link.meet_while_polling(&domain)?;
            assert!(
                !successor.to_vec(..)?.contains(&DATA),
                "the write went on into other memory ({kind})"
            );
        }
        Ok(())
    };
    let initiator = |info: &Info, link: &mut Link| {
        for (_, is_read) in CASES {
            let domain = manual(info)?;
            let (endpoint, peer, remote) = connect(&domain, link)?;
            let own = exposed(&endpoint, vec![if is_read { 0 } else { DATA }; LEN])?;
            let op = match is_read {
                true => endpoint.read(peer, own.slice(..)?, &remote).post()?,
                false => endpoint
                    .write(peer, own.slice(..)?, &remote)
                    .delivered()
                    .post()?,
            };
            stop_halfway(&domain, link, Some(own.memory()).filter(|_| is_read))?;
            link.meet()?;
            assert!(op.done_within(LONG));
            assert!(
                !own.memory().to_vec(..)?.contains(&REUSED),
                "the read went on in other memory"
            );
            link.meet_while_polling(&domain)?;
        }
        Ok(())
    };
    // With cross-memory attach, shm copies everything in one step, and there is no middle. The
    // others spoil freed memory.
    let variables = [
        ("FI_SHM_DISABLE_CMA", "1"),
        ("MALLOC_PERTURB_", "165"),
        ("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0"),
    ];
    isolated_under(&[], &variables, || {
        two_processes(&software_providers(), Caps::RMA, target, initiator);
        Ok(())
    });
}

#[test]
fn a_buffer_that_comes_back_from_a_closed_endpoint_is_out_of_the_peers_reach() {
    const VERBS: [&str; 3] = ["send", "write", "read"];
    let initiator = |info: &Info, link: &mut Link| {
        for verb in VERBS {
            let domain = manual(info)?;
            let (endpoint, peer, remote) = connect(&domain, link)?;
            let op = match verb {
                "send" => endpoint.send(peer, vec![DATA; LEN]).post()?,
                "write" => endpoint.write(peer, vec![DATA; LEN], &remote).post()?,
                _ => endpoint.read(peer, vec![0; LEN], &remote).post()?,
            };
            domain.progress()?;
            drop(endpoint);
            let failed = op
                .wait_timeout(LONG)
                .err()
                .ok_or("it ended without the peer")?;
            assert_eq!(failed.kind(), ErrorKind::Closed, "{verb}: {failed}");
            // One that is withheld must not have been freed, or this would take its place.
            let mut buffer = failed.into_buffer().unwrap_or_else(|| vec![0; LEN]);
            buffer.fill(REUSED);
            link.meet()?;
            link.meet_while_polling(&domain)?;
            assert!(
                !buffer.contains(&DATA),
                "the peer wrote to the buffer of a {verb}"
            );
        }
        Ok(())
    };
    let target = |info: &Info, link: &mut Link| {
        for verb in VERBS {
            let domain = manual(info)?;
            let memory = Memory::from_vec(vec![if verb == "read" { DATA } else { 0 }; LEN]);
            let (endpoint, region) = serve(&domain, link, memory)?;
            link.meet()?;
            let _incoming = (verb == "send")
                .then_some(region.slice(..)?)
                .map(|all| endpoint.recv(all).post());
            let start = Instant::now();
            poll_until(&domain, || Ok(start.elapsed() > SHORT))?;
            assert!(
                !region.memory().to_vec(..)?.contains(&REUSED),
                "the peer read the buffer of a {verb}"
            );
            link.meet()?;
        }
        Ok(())
    };
    two_processes(
        &software_providers(),
        Caps::RMA | Caps::MSG,
        initiator,
        target,
    );
}
