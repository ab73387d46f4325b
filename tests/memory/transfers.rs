//! Reads and writes of every shape. The functions run again under the demands of `modes`.

use crate::*;

pub fn sizes<M: Threading>(Pair { a, b, to_b, .. }: &Pair<M>, lens: &[usize]) -> TestResult {
    for &len in lens {
        let region = exposed(b, vec![0xee_u8; len + 6])?;
        let middle = RemoteRegion::from_bytes(&region.remote().to_bytes())?.slice(3..len + 3)?;
        let sent = a
            .write(*to_b, pattern(len, 1), &middle)
            .delivered()
            .post()?
            .wait_timeout(LONG)?;
        assert!(
            region.memory().to_vec(..)? == [&[0xee; 3], &sent[..], &[0xee; 3]].concat(),
            "a write of {len}"
        );
        let read = a
            .read(*to_b, vec![0; len], &middle)
            .post()?
            .wait_timeout(LONG)?;
        assert!(read == pattern(len, 1), "a read of {len}");
    }
    Ok(())
}

pub fn buffers(Pair { a, b, to_b, .. }: &Pair) -> TestResult {
    const LEN: usize = 5000;
    let target = exposed(b, vec![0_u8; LEN])?;
    let remote = target.remote();
    let own = MemoryRegion::new(a, &Memory::from_vec(pattern(LEN, 1)), Access::empty())?;
    let mut registered = Registered::new(a, vec![0_u8; LEN])?;
    let pool = Pool::<u8>::new(a, 2, LEN)?;

    a.write(*to_b, own.slice(..)?, &remote).delivered().wait()?;
    a.read(*to_b, &mut registered, &remote).wait()?;
    assert!(registered[..] == pattern(LEN, 1));

    registered.copy_from_slice(&pattern(LEN, 2));
    a.write(*to_b, registered, &remote).delivered().wait()?;
    let mut pooled = a
        .read(*to_b, pool.take().ok_or("none is free")?, &remote)
        .wait()?;
    assert!(pooled[..] == pattern(LEN, 2));

    pooled.copy_from_slice(&pattern(LEN, 3));
    a.write(*to_b, pooled, &remote).delivered().wait()?;
    a.read(*to_b, own.slice(..)?, &remote).wait()?;
    assert!(own.memory().to_vec(..)? == pattern(LEN, 3));
    assert_eq!(pool.available(), 2);

    static READ_ONLY: [u8; 20_000] = [4; 20_000];
    let large = exposed(b, vec![0_u8; READ_ONLY.len()])?;
    a.write(*to_b, &READ_ONLY, &large.remote())
        .delivered()
        .wait()?;
    assert!(large.memory().to_vec(..)? == READ_ONLY);

    let mut borrowed = [0; 4];
    a.write(*to_b, b"lent", &remote).delivered().wait()?;
    a.read(*to_b, &mut borrowed, &remote).wait()?;
    assert_eq!(&borrowed, b"lent");
    Ok(())
}

pub fn vectored(Pair { a, b, to_b, .. }: &Pair) -> TestResult {
    // Within every provider's limits on pieces, and beyond them on either side.
    for (here, there, len) in [
        (2, 1, 60),
        (1, 2, 60),
        (2, 3, 6000),
        (20, 3, 6000),
        (3, 20, 6000),
        (2, 3, 120_000),
    ] {
        let data = pattern(len, 5);
        let share = len / there;
        let regions: Vec<_> = (0..there)
            .map(|_| exposed(b, vec![0_u8; share + 1]))
            .collect::<Result<_>>()?;
        let remotes: Vec<_> = regions
            .iter()
            .map(|region| region.remote().slice(1..))
            .collect::<Result<_>>()?;
        let pieces = Vectored(data.chunks(len / here).map(<[u8]>::to_vec).collect());
        a.write_scattered(*to_b, pieces, &remotes)
            .delivered()
            .post()?
            .wait_timeout(LONG)?;
        for (region, expected) in regions.iter().zip(data.chunks(share)) {
            assert!(
                region.memory().to_vec(..)? == [&[0], expected].concat(),
                "{len} bytes, {here} to {there}"
            );
        }
        let read = a
            .read_gathered(*to_b, Vectored(vec![vec![0; len / here]; here]), &remotes)
            .post()?;
        assert!(
            read.wait_timeout(LONG)?.0.concat() == data,
            "{len} bytes, {here} from {there}"
        );
    }
    Ok(())
}

pub fn paged(Pair { a, b, to_b, .. }: &Pair) -> TestResult {
    const PAGES: [(usize, usize); 6] = [(0, 7), (1, 2), (2, 3), (3, 4), (6, 0), (5, 5)];
    for page in [3, 2500] {
        let source = (1..=8 * page as u32).collect::<Vec<_>>();
        let target = exposed(b, vec![0_u32; 8 * page])?;
        let mut there = vec![0; 8 * page];
        let mut here = vec![0; 8 * page];
        for (from, to) in PAGES {
            there[to * page..][..page].copy_from_slice(&source[from * page..][..page]);
            here[from * page..][..page].copy_from_slice(&source[from * page..][..page]);
        }
        let write = a
            .write_pages(*to_b, source, &target.remote(), page, PAGES)
            .data(9)
            .post()?;
        b.receive_queue().wait_immediates(9, 1, LONG)?;
        assert!(
            target.memory().to_vec(..)? == there,
            "the immediate came before every page"
        );
        write.wait_timeout(LONG)?;
        let read = a
            .read_pages(*to_b, vec![0; 8 * page], &target.remote(), page, PAGES)
            .post()?;
        assert!(read.wait_timeout(LONG)? == here);
        assert!(
            b.receive_queue().try_event().is_none(),
            "the immediate came twice"
        );
    }
    Ok(())
}

pub fn empty(Pair { a, b, to_b, .. }: &Pair) -> TestResult {
    let region = exposed(b, vec![7_u64])?;
    let nothing = exposed(b, Vec::<u64>::new())?;
    for remote in [
        region.remote(),
        region.remote().slice(1..)?,
        nothing.remote(),
    ] {
        a.write(*to_b, Vec::new(), &remote)
            .post()?
            .wait_timeout(LONG)?;
        a.read(*to_b, Vec::new(), &remote)
            .post()?
            .wait_timeout(LONG)?;
        a.write(*to_b, Vectored(Vec::<Vec<u64>>::new()), &remote)
            .post()?
            .wait_timeout(LONG)?;
        a.read_gathered(
            *to_b,
            Vectored(vec![Vec::new(); 3]),
            &[remote.clone(), remote],
        )
        .post()?
        .wait_timeout(LONG)?;
    }
    let own = exposed(a, Vec::<u64>::new())?;
    a.write(*to_b, own.slice(..)?, &region.remote())
        .post()?
        .wait_timeout(LONG)?;
    a.read_pages(*to_b, vec![0], &region.remote(), 1, [])
        .post()?
        .wait_timeout(LONG)?;
    a.write_pages(*to_b, vec![0], &region.remote(), 1, [])
        .data(4)
        .post()?
        .wait_timeout(LONG)?;
    b.receive_queue().wait_immediates(4, 1, LONG)?;
    assert_eq!(
        a.read(*to_b, vec![0], &region.remote())
            .post()?
            .wait_timeout(LONG)?,
        [7]
    );
    Ok(())
}

pub fn injected(
    Pair {
        domain, a, b, to_b, ..
    }: &Pair,
) -> TestResult {
    let len = a.info().inject_size().min(8000);
    let region = exposed(b, vec![0_u8; len])?;
    let mut data = pattern(len, 3);
    a.write(*to_b, &data, &region.remote()).inject().wait()?;
    data.fill(0);
    await_contents(domain, &region, &pattern(len, 3))?;
    a.write(*to_b, (b"in", b"two"), &region.remote())
        .inject()
        .data(6)
        .wait()?;
    b.receive_queue().wait_immediates(6, 1, LONG)?;
    assert_eq!(region.memory().to_vec(..5)?, b"intwo");
    Ok(())
}

#[test]
fn every_size_is_written_and_read_in_both_modes() {
    const LENS: [usize; 8] = [1, 8, 200, 4096, 4097, 16 << 10, 65 << 10, 4 << 20];
    on(&providers(), Caps::RMA, |info| {
        sizes(&Pair::open(info)?, &LENS)?;
        sizes(&Pair::open_as::<Local>(info)?, &LENS)
    });
}

#[test]
fn every_kind_of_buffer_serves() {
    each_pair(Caps::RMA, buffers);
}

#[test]
fn pieces_need_not_match_across_the_sides() {
    each_pair(Caps::RMA, vectored);
}

#[test]
fn pages_go_where_they_are_sent_and_nowhere_else() {
    each_pair(Caps::RMA, paged);
}

#[test]
fn transfers_of_nothing_complete() {
    each_pair(Caps::RMA, empty);
    on(&["udp;ofi_rxd"], Caps::RMA, |info| {
        empty(&Pair::open(info)?)
    });
}

#[test]
fn an_injected_buffer_is_free_at_once() {
    each_pair(Caps::RMA, injected);
}

#[test]
fn a_batch_arrives_even_if_its_end_never_comes() {
    each_pair(
        Caps::RMA,
        |Pair {
             domain, a, b, to_b, ..
         }| {
            let region = exposed(b, vec![0_usize; 50])?;
            for place in 0..50 {
                drop(
                    a.write(*to_b, vec![place + 1], &region.remote().slice(place..)?)
                        .more()
                        .post()?,
                );
            }
            a.flush(LONG)?;
            await_contents(domain, &region, &(1..=50).collect::<Vec<_>>())
        },
    );
}

#[test]
fn each_completion_level_works_or_is_refused() {
    each_pair(
        Caps::RMA,
        |Pair {
             domain, a, b, to_b, ..
         }| {
            let region = exposed(b, vec![0_u8])?;
            let write = |value, level| {
                a.write(*to_b, vec![value], &region.remote())
                    .completion(level)
                    .wait()
            };
            for (value, level) in [
                (1, CompletionLevel::Injected),
                (2, CompletionLevel::Transmitted),
            ] {
                write(value, level)?;
                await_contents(domain, &region, &[value])?;
            }
            write(3, CompletionLevel::Delivered)?;
            assert_fails(
                write(4, CompletionLevel::Matched),
                ErrorKind::Unsupported,
                "matched",
            );
            assert_eq!(region.memory().to_vec(..)?, [3]);
            let committed = write(5, CompletionLevel::Committed);
            match a.info().caps().contains(Caps::RMA_PMEM) {
                true => assert_eq!(committed?, region.memory().to_vec(..)?),
                false => assert_fails(committed, ErrorKind::Unsupported, "FI_RMA_PMEM"),
            }
            Ok(())
        },
    );
}

#[test]
fn a_fenced_read_sees_the_write_before_it() {
    on(&["sockets"], Caps::RMA | Caps::FENCE, |info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        let region = exposed(&b, vec![0_u8; 1 << 20])?;
        let write = a.write(to_b, vec![9; 1 << 20], &region.remote()).post()?;
        let read = a
            .read(to_b, vec![0], &region.remote().slice((1 << 20) - 1..)?)
            .fence()
            .post()?;
        assert_eq!(read.wait_timeout(LONG)?, [9]);
        assert!(write.is_done());
        Ok(())
    });
}

#[test]
fn one_memory_serves_many_regions_across_domains() {
    let memory = Memory::<u32>::zeroed(2).expect("it is small");
    let pairs: Vec<_> = providers()
        .iter()
        .map(|name| Pair::open(&info(name, Caps::RMA)).expect("it opens"))
        .collect();
    let register =
        |pair: &Pair, access| MemoryRegion::new(&pair.b, &memory, access).expect("it registers");
    let readable: Vec<_> = pairs
        .iter()
        .map(|pair| register(pair, Access::REMOTE_READ))
        .collect();
    for (value, writer) in (1..).zip(&pairs) {
        let writable = register(writer, Access::REMOTE_WRITE);
        writer
            .a
            .write(writer.to_b, &[value, 7], &writable.remote())
            .delivered()
            .wait()
            .expect("it writes");
        for (reader, region) in pairs.iter().zip(&readable) {
            assert_eq!(
                reader
                    .a
                    .read(reader.to_b, vec![0; 2], &region.remote())
                    .wait()
                    .expect("it reads"),
                [value, 7]
            );
        }
    }
}
