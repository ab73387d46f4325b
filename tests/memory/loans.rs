//! Buffers that are lent to a peer.

use crate::*;

fn mappings() -> usize {
    std::fs::read_to_string("/proc/self/maps")
        .unwrap()
        .lines()
        .count()
}

#[test]
fn a_buffer_comes_back_where_it_was_with_the_peers_data() {
    each_pair(
        Caps::RMA,
        |Pair {
             a, b, to_a, to_b, ..
         }| {
            let pool = Pool::<u8>::new(b, 2, 1 << 20)?;
            for len in [1, 5000, 200_001, 1 << 20] {
                let buffer = pattern(len, 1);
                let place = buffer.as_ptr();
                let loan = Loan::new(b, buffer, BOTH)?;
                assert!(
                    a.read(*to_b, vec![0; len], &loan.remote())
                        .post()?
                        .wait_timeout(LONG)?
                        == pattern(len, 1)
                );
                a.write(*to_b, pattern(len, 2), &loan.remote())
                    .data(5)
                    .post()?
                    .wait_timeout(LONG)?;
                b.receive_queue().wait_immediates(5, 1, LONG)?;
                let buffer = loan.end();
                assert!(
                    buffer.as_ptr() == place && buffer == pattern(len, 2),
                    "{len} bytes"
                );

                let mut page = pool.take().ok_or("one is free")?;
                page.set_len(len)?;
                let loan = Loan::new(b, page, Access::REMOTE_WRITE)?;
                a.write(*to_b, pattern(len, 3), &loan.remote())
                    .delivered()
                    .post()?
                    .wait_timeout(LONG)?;
                let page = loan.end();
                assert!(page[..] == pattern(len, 3));
                // The pool's own registration still serves.
                let source = exposed(a, pattern(len, 4))?;
                assert!(
                    b.read(*to_a, page, &source.remote())
                        .post()?
                        .wait_timeout(LONG)?[..]
                        == pattern(len, 4)
                );
            }
            drop(Loan::new(b, pool.take().ok_or("one is free")?, BOTH)?);
            assert_eq!(pool.available(), 2);
            let refused = Loan::new(b, vec![1u8], Access::from_bits_retain(1)).unwrap_err();
            assert_eq!(refused.into_buffer(), Some(vec![1]));
            Ok(())
        },
    );
}

#[test]
fn a_write_that_is_under_way_or_comes_later_never_reaches_the_buffer() {
    const LEN: usize = 8 << 20;
    on(&providers(), Caps::RMA, |info| {
        for take_back in [Loan::end, Loan::recall] {
            let Pair {
                domain, a, b, to_b, ..
            } = Pair::open(info)?;
            let greeted = exposed(&b, vec![0u8])?;
            a.write(to_b, vec![1], &greeted.remote())
                .delivered()
                .post()?
                .wait_timeout(LONG)?;
            let loan = Loan::new(&b, vec![0u8; LEN], Access::REMOTE_WRITE)?;
            let remote = loan.remote();
            let first = a.write(to_b, vec![1; LEN], &remote).delivered().post()?;
            domain.progress()?;
            let mut buffer = take_back(loan);
            buffer.fill(7);
            let second = a.write(to_b, vec![2; 100], &remote).delivered().post();
            first.done_within(10 * SHORT);
            second
                .iter()
                .for_each(|second| _ = second.done_within(SHORT));
            assert!(buffer == vec![7; LEN]);
        }
        Ok(())
    });
}

#[test]
fn loans_use_up_neither_addresses_nor_mappings() {
    isolated(|| {
        let endpoint = Endpoint::open(&Domain::open(&info("tcp", Caps::RMA))?)?;
        let pool = Pool::<u8>::new(&endpoint, 200, (256 << 10) + 64)?;
        let mut pages: Vec<_> = std::iter::from_fn(|| pool.take()).collect();
        let before = mappings();
        for _ in 0..3 {
            let lend = |page| Loan::new(&endpoint, page, BOTH).map(Loan::end);
            pages = pages
                .into_iter()
                .map(lend)
                .collect::<std::result::Result<_, _>>()?;
        }
        assert!(mappings() < before + 10, "{} more", mappings() - before);
        Ok(())
    });
}
