//! Address vectors, and the checks on each `Peer`.

use crate::fixtures::*;
use libfabric::{ErrorKind::InvalidInput, *};
use std::net::SocketAddr;
use support::*;

const STRANGER: &str = "belongs to another address vector, or has been removed";

in_both_modes! {
    #[caps(Caps::MSG)]
    fn a_peer_of_another_vector_is_refused<M>(info: &Info) -> TestResult {
        let Pair { domain, a, b, to_a, to_b } = acquainted::<M>(info)?;
        assert_eq!(to_a.index(), to_b.index());
        assert_eq!(returned(a.send(to_a, vec![7u8]).post(), InvalidInput, STRANGER), [7]);
        assert_fails(a.send(to_a, b"x").inject().wait(), InvalidInput, STRANGER);
        assert_fails(Endpoint::open(&domain)?.send(to_b, b"x").wait(), InvalidInput, STRANGER);
        assert_fails(a.address_vector().address(to_a), InvalidInput, STRANGER);
        assert_fails(a.address_vector().raw_peer(to_a), InvalidInput, STRANGER);
        assert_fails(a.address_vector().remove(to_a), InvalidInput, STRANGER);
        assert_delivers(&a, to_b, &b);
        Ok(())
    }

    #[caps(Caps::MSG)]
    fn a_removed_peer_never_reaches_anybody<M>(info: &Info) -> TestResult {
        let Pair { domain, a, b, to_b, .. } = acquainted::<M>(info)?;
        a.address_vector().remove(to_b)?;
        assert_fails(a.address_vector().remove(to_b), InvalidInput, STRANGER);
        let c = Endpoint::open(&domain)?;
        let (to_c, to_b_again) = (a.insert(&c.address()?)?, a.insert(&b.address()?)?);
        assert_fails(a.send(to_b, b"x").wait(), InvalidInput, STRANGER);
        assert_eq!((to_b_again.index(), to_c.index()), (0, 1));
        assert_delivers(&a, to_c, &c);
        assert_delivers(&a, to_b_again, &b);
        Ok(())
    }
}

#[test]
fn insertions_are_counted() {
    everywhere(Caps::MSG, |info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        assert_eq!(a.insert(&b.address()?)?, to_b);
        a.address_vector().remove(to_b)?;
        assert_eq!(a.address_vector().address(to_b)?, b.address()?);
        assert_delivers(&a, to_b, &b);
        a.address_vector().remove(to_b)?;
        assert_fails(a.send(to_b, b"x").wait(), InvalidInput, STRANGER);
        Ok(())
    });
}

#[test]
fn a_message_outlives_the_removal_of_both_its_ends() {
    everywhere(Caps::MSG, |info| {
        let Pair {
            a, b, to_a, to_b, ..
        } = acquainted::<Shared>(info)?;
        let sent = a.send(to_b, pattern(1 << 20, 1)).post()?;
        sent.done_within(SHORT);
        a.address_vector().remove(to_b)?;
        b.address_vector().remove(to_a)?;
        assert!(
            b.recv(vec![0u8; 1 << 20])
                .post()?
                .wait_timeout(LONG)?
                .message()
                == pattern(1 << 20, 1)
        );
        Ok(sent.wait_timeout(LONG).map(drop)?)
    });
}

#[test]
fn an_address_that_the_provider_cannot_use_is_refused() {
    everywhere(Caps::MSG, |info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        let is_ip = a.address()?.socket_address().is_some();
        let others = [
            "fi_addr_77://00",
            "fi_sockaddr_in6://[::1]:1",
            "fi_sockaddr_in://127.0.0.1:0",
        ];
        for text in others.into_iter().chain(is_ip.then_some("fi_shm://1:0:0")) {
            assert_fails(
                a.insert(&text.parse()?),
                InvalidInput,
                &format!("{text} cannot be a peer"),
            );
        }
        assert_delivers(&a, to_b, &b);
        Ok(())
    });
}

#[test]
fn a_full_vector_says_so_and_keeps_its_peers() {
    const MANY: usize = 1100;
    // On old versions of shm, the library takes one place.
    for (provider, room) in [
        ("shm", 255..=256),
        ("udp;ofi_rxd", 1024..=1024),
        ("sockets", MANY..=MANY),
    ] {
        on(&[provider], Caps::MSG, |info| {
            let Pair { a, b, to_b, .. } = Pair::open(info)?;
            let nobody = Nobody::on(info)?;
            let mut names = OtherNames(Vec::new());
            let mut insert = |number: usize| {
                a.insert(&match nobody.address.socket_address() {
                    Some(held) => {
                        SocketAddr::from(([127, 1, (number >> 8) as u8, number as u8], held.port()))
                            .into()
                    }
                    None => names.add(&nobody.address),
                })
            };
            let count = 1 + (1..MANY).map_while(|number| insert(number).ok()).count();
            assert!(room.contains(&count), "{count} peers");
            if count < MANY {
                assert_fails(insert(MANY), ErrorKind::Exhausted, "");
            }
            assert_eq!(a.insert(&b.address()?)?, to_b);
            assert_delivers(&a, to_b, &b);
            Ok(())
        });
    }
}

/// Links to one shm endpoint's file, which cost less than as many endpoints.
struct OtherNames(Vec<String>);

impl OtherNames {
    fn add(&mut self, address: &Address) -> Address {
        let name = format!("{address}-{}", self.0.len());
        let [original, link] =
            [&address.to_string(), &name].map(|name| name.replace("fi_shm://", "/dev/shm/"));
        std::fs::hard_link(original, &link).unwrap();
        self.0.push(link);
        name.parse().unwrap()
    }
}

impl Drop for OtherNames {
    fn drop(&mut self) {
        for link in &self.0 {
            drop(std::fs::remove_file(link));
        }
    }
}

#[test]
fn a_vector_of_any_capacity_grows_or_is_refused() {
    on(&software(), Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        assert_fails(
            AddressVector::with_capacity(&domain, usize::MAX),
            InvalidInput,
            "at most",
        );
        let peers = AddressVector::with_capacity(&domain, 1)?;
        let all: Vec<_> = (0..4)
            .map(|_| {
                Endpoint::builder(&domain)
                    .address_vector(&peers)
                    .open()
                    .unwrap()
            })
            .collect();
        for (rank, endpoint) in all.iter().enumerate() {
            let peer = peers.insert(&endpoint.address()?)?;
            assert_eq!(peer.index(), rank);
            assert_delivers(&all[0], peer, endpoint);
        }
        Ok(())
    });
}

#[test]
fn a_name_without_an_endpoint_is_refused() {
    on(&["shm"], Caps::MSG, |info| {
        let domain = Domain::open(info)?;
        let a = Endpoint::open(&domain)?;
        let closed = Endpoint::open(&domain)?.address()?;
        let names = [
            format!("{closed}"),
            format!("{closed}-never"),
            format!("{:x<255}", closed),
            "a://".into(),
            "a://..".into(),
        ];
        for name in names {
            assert_fails(
                a.insert(&name.parse()?),
                ErrorKind::Unreachable,
                &format!("{name} is not an open endpoint"),
            );
        }
        let Pair { a, b, to_b, .. } = Pair::of(a, Endpoint::open(&domain)?)?;
        assert_delivers(&a, to_b, &b);
        Ok(())
    });
}
