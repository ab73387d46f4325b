//! What the manual asks of an application, though no software provider insists on it.

use libfabric::*;
use support::*;

#[test]
fn a_queue_is_not_read_before_it_has_an_endpoint() {
    with_layer(|layer| {
        layer.set("enable", 1);
        let domain = Domain::open(&info("tcp", Caps::MSG))?;
        let queue = CompletionQueue::open(&domain)?;
        domain.progress()?;
        assert_fails(queue.wait_event(SHORT), ErrorKind::TimedOut, "no event");
        assert_eq!(
            layer.get("calls.fi_cq_read") + layer.get("calls.fi_trywait"),
            0
        );

        let _endpoint = Endpoint::builder(&domain).queue(&queue).open()?;
        domain.progress()?;
        assert!(layer.get("calls.fi_cq_read") > 0);
        Ok(())
    });
}

#[test]
fn tags_and_masks_keep_to_the_bits_that_the_provider_has() -> TestResult {
    // rxm answers with the format that it is asked for, and matches all bits even so.
    let info = hints("tcp;ofi_rxm")
        .caps(Caps::TAGGED)
        .tag_format(0xaaaa)
        .first()?;
    assert_eq!(info.tag_format(), 0xaaaa);
    let Pair { a, b, to_b, .. } = Pair::open(&info)?;
    let why = "tag 0x10007 is wider than the 16 bits";
    assert_fails(
        a.send(to_b, b"wide").tag(0x1_0007).post(),
        ErrorKind::InvalidInput,
        why,
    );
    assert_fails(
        b.recv(vec![0u8; 8]).tag(0x1_0007).post(),
        ErrorKind::InvalidInput,
        why,
    );
    assert_fails(b.peek(0x1_0007).try_wait(), ErrorKind::InvalidInput, why);

    // A mask that had its upper bits would take the first message.
    let unlimited = Endpoint::open(&Domain::open(&support::info("tcp;ofi_rxm", Caps::TAGGED))?)?;
    let also_to_b = unlimited.insert(&b.address()?)?;
    let _serving = unlimited.domain().progress_thread()?;
    let any = b.recv(vec![0u8; 8]).ignore(u64::MAX).post()?;
    for tag in [0x1_0007, 0xffff] {
        drop(unlimited.send(also_to_b, b"any").tag(tag).post()?);
    }
    assert_eq!(any.wait_timeout(LONG)?.tag(), 0xffff);
    Ok(())
}

#[test]
fn a_list_of_pieces_stays_as_it_is_until_its_operation_is_over() {
    with_layer(|layer| {
        layer.set("demand.async_iov", 1);
        let info = info("tcp", Caps::MSG);
        assert!(info.mode().contains(Mode::ASYNC_IOV));
        let Pair { a, b, to_b, .. } = Pair::open(&info)?;
        let whole = b.recv(vec![0u8; 5]).post()?;
        let in_pieces = b.recv((vec![0u8; 1], vec![0u8; 4])).post()?;
        for _ in 0..2 {
            drop(a.send(to_b, (b"he".to_vec(), b"llo".to_vec())).post()?);
        }
        assert_eq!(whole.wait_timeout(LONG)?.message(), b"hello");
        assert_eq!(
            in_pieces.wait_timeout(LONG)?.into_buffer(),
            (b"h".to_vec(), b"ello".to_vec())
        );
        Ok(())
    });
}
