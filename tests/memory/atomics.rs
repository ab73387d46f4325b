//! Every atomic on every type, against the same arithmetic done here.

use crate::*;
use libfabric::atomic::*;
use std::fmt::Debug;

/// A target, an operand and a value to compare with, in each order and with zeros.
const CASES: [[i8; 3]; 8] = [
    [5, 3, 5],
    [3, 5, 6],
    [6, 2, 3],
    [0, 4, 0],
    [7, 0, -1],
    [0, 0, 1],
    [-3, 2, -3],
    [-2, -6, 4],
];

/// Posts atomics side by side, since one after another is slow on some providers.
struct Trial<'a, T: Element> {
    pair: &'a Pair,
    cases: [Vec<T>; 3],
    region: MemoryRegion<T>,
    posted: Vec<Posted<T>>,
    lacking: usize,
}

struct Posted<T: Element> {
    name: String,
    op: Op<Vec<T>>,
    yields: Vec<T>,
    leaves: Vec<T>,
}

impl<'a, T: Element + PartialEq + Debug> Trial<'a, T> {
    fn new(pair: &'a Pair, number: fn(i8) -> T) -> Result<Self> {
        let cases = [0, 1, 2].map(|column| CASES.map(|case| number(case[column])).to_vec());
        Ok(Self {
            pair,
            region: exposed(&pair.b, cases[0].repeat(32))?,
            cases,
            posted: Vec::new(),
            lacking: 0,
        })
    }

    fn place(&self) -> Result<RemoteRegion<T>> {
        self.region
            .remote()
            .slice(self.posted.len() * CASES.len()..)
    }

    fn note(
        &mut self,
        name: String,
        limit: Result<usize>,
        posted: Result<Op<Vec<T>>, Failed<Vec<T>>>,
        yields: usize,
        reference: impl Fn(T, T, T) -> T,
    ) {
        if limit.is_err() {
            self.lacking += 1;
            return assert_fails(posted, ErrorKind::Unsupported, "lacks this operation");
        }
        let [targets, operands, compared] = &self.cases;
        let leaves = (0..CASES.len())
            .map(|case| reference(targets[case], operands[case], compared[case]))
            .collect();
        self.posted.push(Posted {
            op: posted.expect(&name),
            name,
            yields: self.cases[yields].clone(),
            leaves,
        });
    }

    fn update(&mut self, op: impl Update<T> + Debug, reference: fn(T, T) -> T) -> Result<()> {
        let Pair { a, to_b, .. } = self.pair;
        let posted = a
            .atomic(*to_b, op, self.cases[1].clone(), &self.place()?)
            .delivered()
            .post();
        self.note(
            format!("{op:?}"),
            a.atomic_limit(op),
            posted,
            1,
            |target, operand, _| reference(target, operand),
        );
        self.fetch(op, reference)
    }

    fn fetch(&mut self, op: impl Fetch<T> + Debug, reference: fn(T, T) -> T) -> Result<()> {
        let Pair { a, to_b, .. } = self.pair;
        let posted = a
            .fetch_atomic(*to_b, op, self.cases[1].clone(), &self.place()?)
            .post();
        let name = format!("fetching {op:?}");
        self.note(
            name,
            a.fetch_atomic_limit(op),
            posted,
            0,
            |target, operand, _| reference(target, operand),
        );
        Ok(())
    }

    fn swap(
        &mut self,
        op: impl Compare<T> + Debug,
        reference: impl Fn(T, T, T) -> T,
    ) -> Result<()> {
        let Pair { a, to_b, .. } = self.pair;
        let posted = a
            .compare_atomic(
                *to_b,
                op,
                &self.cases[2],
                self.cases[1].clone(),
                &self.place()?,
            )
            .post();
        self.note(
            format!("{op:?}"),
            a.compare_atomic_limit(op),
            posted,
            0,
            reference,
        );
        Ok(())
    }

    fn compare(&mut self, op: impl Compare<T> + Debug, holds: fn(&T, &T) -> bool) -> Result<()> {
        self.swap(op, |target, operand, compared| {
            if holds(&compared, &target) {
                operand
            } else {
                target
            }
        })
    }

    fn on_any(&mut self, sum: fn(T, T) -> T, product: fn(T, T) -> T) -> Result<()> {
        self.update(Sum, sum)?;
        self.update(Product, product)?;
        self.update(Write, |_, operand| operand)?;
        self.fetch(Read, |target, _| target)?;
        self.compare(IfEqual, T::eq)?;
        self.compare(IfNotEqual, T::ne)
    }

    fn on_ordered(&mut self) -> Result<()>
    where
        T: Ordered + PartialOrd,
    {
        self.update(
            Min,
            |target, operand| if operand < target { operand } else { target },
        )?;
        self.update(
            Max,
            |target, operand| if operand > target { operand } else { target },
        )?;
        self.compare(IfLessOrEqual, T::le)?;
        self.compare(IfLess, T::lt)?;
        self.compare(IfGreaterOrEqual, T::ge)?;
        self.compare(IfGreater, T::gt)
    }

    fn check(self) -> TestResult {
        let element = std::any::type_name::<T>();
        println!(
            "{element}: {} done, {} lacking",
            self.posted.len(),
            self.lacking
        );
        assert!(
            self.lacking == 0 || size_of::<T>() > 8,
            "{} atomics on {element} are lacking",
            self.lacking
        );
        for (
            place,
            Posted {
                name,
                op,
                yields,
                leaves,
            },
        ) in self.posted.into_iter().enumerate()
        {
            assert_eq!(
                op.wait_timeout(LONG)?,
                yields,
                "the buffer of {name} on {element}"
            );
            let left = self
                .region
                .memory()
                .to_vec(place * CASES.len()..(place + 1) * CASES.len())?;
            assert_eq!(left, leaves, "the target of {name} on {element}");
        }
        Ok(())
    }
}

#[test]
fn every_operation_on_every_type_matches_local_arithmetic() {
    each(Caps::ATOMIC, |info| {
        let pair = Pair::open(info)?;
        macro_rules! integers {
            ($($type:ty),*) => {$(
                let mut trial = Trial::new(&pair, |number| number as $type)?;
                trial.on_any(<$type>::wrapping_add, <$type>::wrapping_mul)?;
                trial.on_ordered()?;
                trial.update(Or, |x, y| x | y)?;
                trial.update(And, |x, y| x & y)?;
                trial.update(Xor, |x, y| x ^ y)?;
                trial.update(LogicalOr, |x, y| (x != 0 || y != 0).into())?;
                trial.update(LogicalAnd, |x, y| (x != 0 && y != 0).into())?;
                trial.update(LogicalXor, |x, y| ((x != 0) != (y != 0)).into())?;
                trial.swap(Masked, |target, operand, mask| operand & mask | target & !mask)?;
                trial.check()?;
            )*};
        }
        macro_rules! floats {
            ($($type:ty),*) => {$(
                let mut trial = Trial::new(&pair, |number| <$type>::from(number) / 4.0)?;
                trial.on_any(|x, y| x + y, |x, y| x * y)?;
                trial.on_ordered()?;
                trial.check()?;
                let mut trial = Trial::new(&pair, |number| Complex::<$type> { re: number.into(), im: 0.5 })?;
                trial.on_any(
                    |x, y| Complex { re: x.re + y.re, im: x.im + y.im },
                    |x, y| Complex { re: x.re * y.re - x.im * y.im, im: x.re * y.im + x.im * y.re },
                )?;
                trial.check()?;
            )*};
        }
        integers!(
            i8, u8, i16, u16, i32, u32, i64, u64, i128, u128, isize, usize
        );
        floats!(f32, f64);
        Ok(())
    });
}

pub fn of_every_length(Pair { a, b, to_b, .. }: &Pair) -> TestResult {
    let limits = [
        a.atomic_limit::<u64>(Sum)?,
        a.fetch_atomic_limit::<u64>(Sum)?,
        a.compare_atomic_limit::<u64>(IfEqual)?,
    ];
    for [plain, fetching, comparing] in [[0; 3], [1; 3], [3; 3], limits] {
        let region = exposed(b, vec![1_u64; plain])?;
        a.atomic(*to_b, Sum, vec![2; plain], &region.remote())
            .delivered()
            .post()?
            .wait_timeout(LONG)?;
        assert!(
            region.memory().to_vec(..)? == vec![3; plain],
            "{plain} sums"
        );

        let region = exposed(b, vec![1_u64; fetching])?;
        let pieces = (vec![2; fetching / 2], vec![2; fetching - fetching / 2]);
        let (first, second) = a
            .fetch_atomic(*to_b, Sum, pieces, &region.remote())
            .post()?
            .wait_timeout(LONG)?;
        assert!(
            [first, second].concat() == vec![1; fetching],
            "{fetching} fetches"
        );
        assert!(
            region.memory().to_vec(..)? == vec![3; fetching],
            "{fetching} fetching sums"
        );

        let region = exposed(b, vec![1_u64; comparing])?;
        let ones = vec![1; comparing];
        let swap = a
            .compare_atomic(*to_b, IfEqual, &ones, vec![5; comparing], &region.remote())
            .post()?;
        assert!(
            swap.wait_timeout(LONG)? == ones && region.memory().to_vec(..)? == vec![5; comparing],
            "{comparing}"
        );
    }
    Ok(())
}

#[test]
fn any_count_up_to_the_limit_works() {
    each(Caps::ATOMIC, |info| of_every_length(&Pair::open(info)?));
}

#[test]
fn an_injected_atomic_has_its_operands_copied_and_is_applied_once() {
    each(Caps::ATOMIC, |info| {
        let Pair {
            domain, a, b, to_b, ..
        } = Pair::open(info)?;
        let fitting = info.inject_size() / 8;
        let limit = a.atomic_limit::<u64>(Sum)?;
        for count in [0, 1, 3, fitting.min(limit)] {
            // Not at the start of its region, so that a wrong offset shows.
            let region = exposed(&b, vec![0_u64; count + 1])?;
            let remote = region.remote().slice(1..)?;
            let mut operands = vec![0; count];
            for round in 1..=20 {
                operands.fill(round);
                a.atomic(to_b, Sum, &operands, &remote).inject().wait()?;
                a.atomic(to_b, Sum, operands.split_at(count / 2), &remote)
                    .inject()
                    .wait()?;
            }
            operands.fill(0);
            await_contents(&domain, &region, &[vec![0], vec![420; count]].concat())?;
        }
        let region = exposed(&b, vec![0_u64; fitting + 1])?;
        let too_long = a
            .atomic(to_b, Sum, vec![1; fitting + 1], &region.remote())
            .inject()
            .wait();
        assert_fails(
            too_long,
            ErrorKind::InvalidInput,
            &format!("at most {} bytes", info.inject_size()),
        );
        Ok(())
    });
}

#[test]
fn an_injected_atomic_is_over_before_its_target_has_polled() {
    on(&["shm"], Caps::ATOMIC, |info| {
        let here = Domain::open(info)?;
        let there = Domain::open(info)?;
        let Pair { a, b, to_b, .. } = Pair::of(Endpoint::open(&here)?, Endpoint::open(&there)?)?;
        let region = exposed(&b, vec![0_u64])?;
        let greeting = a.atomic(to_b, Sum, vec![1], &region.remote()).post()?;
        poll_until(&there, || {
            Ok(greeting.is_done() && region.memory().to_vec(..)? == [1])
        })?;
        a.atomic(to_b, Sum, &[2], &region.remote())
            .inject()
            .wait()?;
        assert_eq!(region.memory().to_vec(..)?, [1]);
        await_contents(&there, &region, &[3])
    });
}

#[test]
fn the_immediate_data_of_an_atomic_arrives_or_is_refused() {
    each(Caps::ATOMIC, |info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        let region = exposed(&b, vec![1_u64])?;
        let result = a.atomic(to_b, Sum, &[2], &region.remote()).data(8).wait();
        if info.provider() != "sockets" {
            assert_fails(
                result,
                ErrorKind::Unsupported,
                "no immediate data on atomics",
            );
            return Ok(());
        }
        b.receive_queue().wait_immediates(8, 1, LONG)?;
        assert_eq!(region.memory().to_vec(..)?, [3]);
        a.atomic(to_b, Sum, &[2], &region.remote())
            .inject()
            .data(9)
            .wait()?;
        b.receive_queue().wait_immediates(9, 1, LONG)?;
        assert_eq!(region.memory().to_vec(..)?, [5]);
        Ok(())
    });
}

#[test]
fn confirming_delivery_spoils_no_later_transfer() {
    each(Caps::ATOMIC | Caps::RMA, |info| {
        let Pair {
            domain, a, b, to_b, ..
        } = Pair::open(info)?;
        let region = exposed(&b, vec![0_u8; 8 * 500])?;
        for _ in 0..4 {
            a.write(to_b, &[1; 500], &region.remote())
                .delivered()
                .wait()?;
            a.atomic(to_b, Sum, &[1; 500], &region.remote())
                .delivered()
                .wait()?;
            assert_eq!(region.memory().to_vec(..500)?, [2; 500]);
        }
        let writable = MemoryRegion::new(&b, region.memory(), Access::REMOTE_WRITE)?;
        let result = a
            .atomic(to_b, Sum, &[1], &writable.remote())
            .delivered()
            .wait();
        let mended_in = if info.provider() == "efa" {
            Version::new(1, 19)
        } else {
            Version::new(2, 6)
        };
        if ["shm", "efa"].contains(&info.provider()) && version() < mended_in {
            assert_fails(result, ErrorKind::Unsupported, "REMOTE_READ");
        } else {
            result?;
        }

        let data = pattern(8 * 500, 1);
        for (place, piece) in data.chunks(500).enumerate() {
            drop(
                a.write(to_b, piece.to_vec(), &region.remote().slice(place * 500..)?)
                    .post()?,
            );
        }
        await_contents(&domain, &region, &data)
    });
}

#[test]
fn racing_initiators_each_fetch_a_value_of_their_own() {
    each(Caps::ATOMIC, |info| {
        let Pair {
            domain, a, b, to_b, ..
        } = Pair::open(info)?;
        let region = exposed(&b, vec![0_u32])?;
        let other = Endpoint::open(&domain)?;
        let draw = |endpoint: &Endpoint, peer| -> Result<Vec<u32>> {
            let post = |_| {
                endpoint
                    .fetch_atomic(peer, Sum, vec![1], &region.remote())
                    .post()
            };
            let ops = (0..100).map(post).collect::<Result<Vec<_>, _>>()?;
            ops.into_iter()
                .map(|op| Ok(op.wait_timeout(LONG)?[0]))
                .collect()
        };
        let also_to_b = other.insert(&b.address()?)?;
        let (ours, theirs) = std::thread::scope(|threads| {
            let theirs = threads.spawn(|| draw(&other, also_to_b));
            (draw(&a, to_b), theirs.join().expect("it does not panic"))
        });
        let mut drawn = [ours?, theirs?].concat();
        drawn.sort_unstable();
        assert_eq!(drawn, (0..200).collect::<Vec<_>>());
        Ok(())
    });
}

#[test]
fn atomics_that_would_crash_the_target_are_refused() {
    each(Caps::ATOMIC, |info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        let region = MemoryRegion::new(&b, &Memory::<u64>::zeroed(100_000)?, BOTH)?;
        let remote = region.remote();
        let invalid = ErrorKind::InvalidInput;
        for count in [a.atomic_limit::<u64>(Sum)? + 1, 100_000] {
            assert_fails(
                a.atomic(to_b, Sum, vec![1; count], &remote).wait(),
                invalid,
                "at most",
            );
            assert_fails(
                a.fetch_atomic(to_b, Sum, vec![1; count], &remote).wait(),
                invalid,
                "at most",
            );
        }
        assert_fails(remote.slice(1..3)?.cast::<u128>(), invalid, "aligned");
        let askew = remote.slice(1..3)?.cast::<Complex<f64>>()?;
        assert_fails(
            a.atomic(to_b, Sum, &[Complex::default()], &askew).wait(),
            invalid,
            "aligned",
        );
        assert_fails(
            a.compare_atomic(to_b, IfEqual, &[0], vec![1, 1], &remote)
                .wait(),
            invalid,
            "to compare with",
        );
        assert_fails(
            a.atomic(to_b, Sum, &[1, 1], &remote.slice(..1)?).wait(),
            invalid,
            "only 8",
        );

        let readable = MemoryRegion::new(&b, region.memory(), Access::REMOTE_READ)?;
        let writable = MemoryRegion::new(&b, region.memory(), Access::REMOTE_WRITE)?;
        let denied = ErrorKind::AccessDenied;
        assert_fails(
            a.atomic(to_b, Sum, &[1], &readable.remote()).wait(),
            denied,
            "REMOTE_WRITE",
        );
        assert_fails(
            a.fetch_atomic(to_b, Sum, vec![1], &writable.remote())
                .wait(),
            denied,
            "REMOTE_READ",
        );
        a.atomic(to_b, Sum, &[4], &writable.remote())
            .post()?
            .wait_timeout(LONG)?;
        poll_until(a.domain(), || Ok(region.memory().to_vec(..1)? == [4]))?;
        // The sockets provider takes every atomic for a write.
        let readable = if info.provider() == "sockets" {
            &region
        } else {
            &readable
        };
        assert_eq!(
            a.fetch_atomic(to_b, Read, vec![9, 9], &readable.remote())
                .post()?
                .wait_timeout(LONG)?,
            [4, 0]
        );
        Ok(())
    });
}

#[test]
fn rxd_takes_more_atomics_than_its_queue_holds_and_fetches_only_where_it_can() {
    on(&["udp;ofi_rxd"], Caps::ATOMIC, |info| {
        let Pair {
            domain, a, b, to_b, ..
        } = Pair::open(info)?;
        let region = exposed(&b, vec![0_u64])?;
        let count = info.limit(Limit::TransmitQueueSize) + 10;
        let fetches = [(); 2].map(|()| a.fetch_atomic(to_b, Sum, vec![0], &region.remote()).post());
        for fetch in fetches {
            match version() < Version::new(2, 6) {
                true => assert_fails(fetch, ErrorKind::Unsupported, "crashes udp;ofi_rxd"),
                false => assert_eq!(fetch?.wait_timeout(LONG)?, [0]),
            }
        }
        (0..count).try_for_each(|_| {
            a.atomic(to_b, Sum, vec![1], &region.remote())
                .post()
                .map(drop)
        })?;
        a.flush(LONG)?;
        await_contents(&domain, &region, &[count as u64])
    });
}

#[test]
fn a_region_does_not_close_while_another_thread_serves_a_peer() {
    with_layer(|layer| {
        layer
            .set("threading", sys::FI_THREAD_SAFE.into())
            .set("linger_us", 20_000);
        let Pair { domain, b, .. } = Pair::open(&info("tcp;ofi_rxm", Caps::ATOMIC))?;
        let regions = (0..5)
            .map(|_| exposed(&b, vec![0_u64]))
            .collect::<Result<Vec<_>>>()?;
        std::thread::scope(|threads| {
            let dropping = threads.spawn(|| drop(regions));
            poll_until(&domain, || Ok(dropping.is_finished()))
        })?;
        assert_eq!(layer.get("overlaps"), 0);
        Ok(())
    });
}
