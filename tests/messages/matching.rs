//! Which receive gets a message, and what it learns.

use crate::fixtures::*;
use libfabric::*;
use support::*;

in_both_modes! {
    #[caps(Caps::MSG | Caps::TAGGED)]
    fn tags_choose_the_receive<M>(info: &Info) -> TestResult {
        let Pair { a, b, to_b, .. } = Pair::open_as::<M>(info)?;
        let receive = || b.recv(vec![0u8; 8]);
        let (untagged, exact) = (receive().post()?, receive().tag(0x21).post()?);
        let (masked, any) = if info.provider() == "shm" && version() < Version::new(1, 22) {
            assert_fails(receive().ignore(1).post(), ErrorKind::Unsupported, "cannot ignore bits of a tag");
            (receive().tag(0x1c).post()?, receive().tag(1 << 40).post()?)
        } else {
            (receive().tag(0x10).ignore(0xf).post()?, receive().ignore(u64::MAX).post()?)
        };
        for tag in [1 << 40, 0x1c, 0x21] {
            a.send(to_b, &[tag]).tag(tag).wait()?;
        }
        for (op, tag) in [(any, 1_u64 << 40), (masked, 0x1c), (exact, 0x21)] {
            let received = op.wait_timeout(LONG)?;
            assert_eq!((received.tag(), received.message()), (tag, &tag.to_ne_bytes()[..]));
        }
        assert!(!untagged.is_done());
        a.send(to_b, b"plain").wait()?;
        let received = untagged.wait_timeout(LONG)?;
        assert_eq!((received.tag(), received.data()), (0, None));
        assert_eq!((received.message(), received.buffer().len()), (&b"plain"[..], 8));
        Ok(())
    }

    #[caps(Caps::MSG | Caps::TAGGED)]
    fn every_form_of_send_carries_its_message_and_data<M>(info: &Info) -> TestResult {
        use CompletionLevel::*;
        let Pair { a, b, to_b, .. } = Pair::open_as::<M>(info)?;
        for (form, level) in (0..32_u8).flat_map(|form| [None, Some(Injected), Some(Transmitted), Some(Delivered)].map(|level| (form, level))) {
            let [is_tagged, has_data, injects, has_more, is_vectored] = [0, 1, 2, 3, 4].map(|bit| form >> bit & 1 == 1);
            let (message, data) = (pattern(40, form), has_data.then_some(u64::from(form - form % 4) << 24));
            let (head, tail) = message.split_at(if is_vectored { 7 } else { 40 });
            let (mut send, mut receive) = (a.send(to_b, (head, tail)), b.recv(vec![0u8; 64]));
            if is_tagged {
                (send, receive) = (send.tag(5), receive.tag(5));
            }
            if has_more {
                (send, receive) = (send.more(), receive.more());
            }
            send = data.into_iter().fold(send, SendBuilder::data);
            send = level.into_iter().fold(send, SendBuilder::completion);
            let incoming = receive.post()?;
            // This ends the receive's batch; sockets loses the data of a message that comes before
            // its receive.
            b.domain().progress()?;
            if injects { send.inject() } else { send }.wait()?;
            let received = incoming.wait_timeout(LONG)?;
            assert_eq!((received.message(), received.data()), (&message[..], data), "{form:05b} {level:?}");
        }
        Ok(())
    }
}

#[test]
fn messages_that_come_early_wait_in_order() {
    everywhere(Caps::TAGGED, |info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        let lens = [8, 70_000, 0, 5000, 300_000, 1];
        let sends: Vec<_> = lens
            .iter()
            .map(|&len| a.send(to_b, pattern(len, 1)).tag(3).post().unwrap())
            .collect();
        sends[5].done_within(SHORT);
        for len in lens {
            let received = b
                .recv(vec![0u8; 300_000])
                .tag(3)
                .post()?
                .wait_timeout(LONG)?;
            assert!(
                received.message() == pattern(len, 1),
                "{} bytes came, for {len}",
                received.byte_len()
            );
        }
        Ok(sends
            .into_iter()
            .try_for_each(|send| send.wait_timeout(LONG).map(drop))?)
    });
}

#[test]
fn only_whole_elements_are_the_message() {
    each(Caps::MSG, |info| {
        let Pair { a, b, to_b, .. } = Pair::open(info)?;
        let incoming = b.recv(vec![0u32; 4]).post()?;
        a.send(to_b, &[1u8; 10]).wait()?;
        let received = incoming.wait_timeout(LONG)?;
        assert_eq!(
            (received.message(), received.byte_len()),
            (&[0x0101_0101; 2][..], 10)
        );
        Ok(())
    });
}

#[test]
fn a_source_is_the_true_sender_or_none() {
    let test = |info: &Info| {
        let domain = Domain::open(info)?;
        let [receiver, first, second, late] = [(); 4].map(|()| Endpoint::open(&domain).unwrap());
        let source_of = |sender: &Endpoint| -> Result<_> {
            let incoming = receiver.recv(vec![0u8; 8]).post()?;
            sender
                .send(sender.insert(&receiver.address()?)?, b"x")
                .post()?
                .wait_timeout(LONG)?;
            Ok(incoming.wait_timeout(LONG)?.source())
        };
        let known = |peer| Some(peer).filter(|_| info.provider() != "udp;ofi_rxd");
        let peers = [
            receiver.insert(&first.address()?)?,
            receiver.insert(&second.address()?)?,
        ];
        assert_eq!(source_of(&second)?, known(peers[1]));
        assert_eq!(source_of(&first)?, known(peers[0]));
        assert_eq!(source_of(&late)?, None);
        let from_late = receiver.insert(&late.address()?)?;
        assert!(source_of(&late)?.is_none_or(|source| source == from_late));
        assert_eq!(source_of(&first)?, known(peers[0]));
        receiver.address_vector().remove(peers[1])?;
        assert_eq!(source_of(&second)?, None);
        Ok(())
    };
    everywhere(Caps::MSG | Caps::SOURCE, test);
    test(&udp().unwrap()).unwrap();
}

#[test]
fn a_directed_receive_takes_only_its_peer() {
    everywhere(Caps::MSG | Caps::TAGGED | Caps::DIRECTED_RECV, |info| {
        let Pair {
            domain,
            a,
            b,
            to_a,
            to_b,
        } = Pair::open(info)?;
        let known = Pair::of(Endpoint::open(&domain)?, b.clone())?;
        let unknown = Endpoint::open(&domain)?;
        let others = [
            (&known.a, known.to_b),
            (&unknown, unknown.insert(&b.address()?)?),
        ];
        assert_fails(
            b.recv(vec![0u8]).tag(1).source(to_b).post(),
            ErrorKind::InvalidInput,
            "another address vector",
        );
        for tag in [Some(1), None] {
            let receive = || tag.into_iter().fold(b.recv(vec![0u8; 8]), RecvBuilder::tag);
            let send = |from: &Endpoint, peer, text: &'static [u8]| {
                tag.into_iter()
                    .fold(from.send(peer, text), SendBuilder::tag)
                    .post()
            };
            let directed = receive().source(to_a).post();
            if tag.is_none() && info.provider() == "tcp" {
                assert_fails(directed, ErrorKind::Unsupported, "would ignore the source");
                continue;
            }
            for &(other, peer) in &others {
                let anyone = receive().post()?;
                let _sent = send(other, peer, b"other")?;
                assert_eq!(anyone.wait_timeout(LONG)?.message(), b"other");
            }
            let _sent = send(&a, to_b, b"a")?;
            assert_eq!(directed?.wait_timeout(LONG)?.message(), b"a");
        }
        Ok(())
    });
}
