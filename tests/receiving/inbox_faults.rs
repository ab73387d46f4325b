//! An inbox under the test layer.

use crate::manual_sockets;
use libfabric::*;
use support::*;

const EPROTO: i64 = 71;

fn pass(pair: &Pair, inbox: &mut Inbox, count: u8) -> TestResult {
    for index in 0..count {
        let _sent = pair.a.send(pair.to_b, vec![index; 8]).post()?;
        assert_eq!(*inbox.wait_message(LONG)?, [index; 8]);
    }
    Ok(())
}

#[test]
fn an_inbox_goes_on_after_faults_and_meets_the_demands_of_hardware() {
    with_layer(|layer| {
        let caps = Caps::MSG | Caps::MULTI_RECV;
        for multi_receive in [false, true] {
            let pair = Pair::open(&manual_sockets(caps)?)?;
            let mut inbox = pair
                .b
                .inbox(8)
                .buffers(1)
                .buffer_len(32)
                .multi_receive(multi_receive)
                .open()?;
            layer
                .set("cq.fail_flags", Caps::RECV.bits() as i64)
                .set("cq.fail", EPROTO);
            pair.a.send(pair.to_b, &[9u8; 8]).wait()?;
            assert_fails(inbox.wait_message(LONG), ErrorKind::Other, "fi_recv");
            pass(&pair, &mut inbox, 20)?;

            layer.set("eagain.percent", 50);
            pass(&pair, &mut inbox, 20)?;
            layer.set("eagain.percent", 0);
        }

        let pair = Pair::open(&manual_sockets(caps)?)?;
        layer.set("fail.post", EPROTO);
        let mut inbox = pair.b.inbox(8).buffers(1).open()?;
        assert_fails(inbox.try_message(), ErrorKind::Other, "fi_recv");
        pass(&pair, &mut inbox, 2)?;
        drop((pair, inbox));
        assert_eq!(layer.get("open"), 0);

        layer
            .set("demand.mr_local", 1)
            .set("demand.mr_endpoint", 1)
            .set("demand.context2", 1);
        let pair = Pair::open(&manual_sockets(caps)?)?;
        assert_fails(
            pair.b.inbox(8).multi_receive(true).open(),
            ErrorKind::Unsupported,
            "cannot be registered",
        );
        let mut inbox = pair.b.inbox(8).buffers(2).open()?;
        pass(&pair, &mut inbox, 1)?;
        let registrations = layer.get("calls.fi_mr_regattr");
        pass(&pair, &mut inbox, 20)?;
        assert_eq!(layer.get("calls.fi_mr_regattr"), registrations);
        drop((pair, inbox));
        assert_eq!(layer.get("open"), 0);
        Ok(())
    });
}
