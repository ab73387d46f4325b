//! The ways in which programs hold buffers, operations and errors.
#![forbid(unsafe_code)]
use libfabric::*;
use std::{sync::Arc, time::Duration};
type BoxError = Box<dyn std::error::Error + Send + Sync>;
/// The same blanket impl as anyhow's and eyre's.
struct Anyhow;
impl<E: std::error::Error + Send + Sync + 'static> From<E> for Anyhow {
    fn from(_: E) -> Self {
        Anyhow
    }
}

fn generic<M: Threading>(info: &Info) -> Result<()> {
    let domain = Domain::open_as::<M>(info)?;
    let ep = Endpoint::open(&domain)?;
    let me = ep.insert(&ep.address()?)?;
    let pool = Pool::<u8, M>::new(&ep, 4, 64)?;
    let r = ep.recv(pool.take().unwrap()).post()?;
    ep.send(me, vec![1u8]).post()?.wait()?;
    assert_eq!(r.wait_timeout(Duration::from_secs(1))?.message(), [1]);
    Ok(())
}
fn generic_buffer<M: Threading, B: SendBuffer<M> + 'static>(ep: &Endpoint<M>, p: Peer, b: B) -> Result<B> {
    Ok(ep.send(p, b).post()?.wait()?)
}
struct Window<M: Threading> {
    rx: Vec<Op<Received<Vec<u8>>, M>>,
    tx: Vec<Op<Vec<u8>, M>>,
}
impl<M: Threading> Window<M> {
    fn turn(&mut self, ep: &Endpoint<M>, p: Peer) -> Result<()> {
        for _ in self.rx.len()..64 {
            self.rx.push(ep.recv(vec![0; 64]).post()?);
        }
        for op in std::mem::take(&mut self.rx) {
            self.rx.push(ep.recv(op.wait()?.into_buffer()).post()?);
        }
        for op in std::mem::take(&mut self.tx) {
            self.tx.push(ep.send(p, op.wait()?).post()?);
        }
        Ok(())
    }
}
struct Server {
    rx: OpSet<Received<Vec<u8>>, usize>,
    tx: OpSet<Vec<u8>>,
}
impl Server {
    fn run(&mut self, ep: &Endpoint, p: Peer) -> Result<(), BoxError> {
        for i in 0..64 {
            self.rx.insert(i, ep.recv(vec![0; 64]).post()?);
        }
        while let Some((i, r)) = self.rx.wait_next() {
            self.tx.insert((), ep.send(p, r?.into_buffer()).post()?);
            let free = self.tx.wait_next().unwrap().1.unwrap_or_else(|f| f.into_buffer().unwrap());
            self.rx.insert(i, ep.recv(free).post()?);
        }
        Ok(())
    }
}
fn halo<M: Threading>(ep: &Endpoint<M>, l: Peer, r: Peer, grid: &mut Vec<f64>) -> Result<(), BoxError> {
    for _ in 0..10 {
        let n = grid.len();
        let (left, rest) = grid.split_at_mut(16);
        let (inner, right) = rest.split_at_mut(n - 32);
        let ((gl, el), (er, gr)) = (left.split_at_mut(8), right.split_at_mut(8));
        scope(|s| -> Result<(), BoxError> {
            let rx = [ep.recv(gl).tag(0).post_in(s)?, ep.recv(gr).tag(1).post_in(s)?];
            let tx = [ep.send(l, &*el).tag(1).post_in(s)?, ep.send(r, &*er).tag(0).post_in(s)?];
            inner[0] += el[0];
            for op in rx {
                inner[1] += op.wait()?.message()[0];
            }
            for op in tx {
                op.wait()?;
            }
            Ok(())
        })?;
        grid[0] = 1.0;
    }
    Ok(())
}
fn borrowed_box(ep: &Endpoint, p: Peer) -> Result<(), BoxError> {
    let mut b = [0u8; 8];
    ep.recv(&mut b).wait()?;
    ep.send(p, &b[..4]).wait()?;
    Ok(())
}
fn borrowed_anyhow(ep: &Endpoint<Local>, p: Peer, v: &mut Vec<u32>) -> Result<(), Anyhow> {
    ep.recv(&mut *v).wait()?;
    ep.send(p, &*v).wait()?;
    ep.send(p, vec![0u8]).post()?.wait()?;
    Ok(())
}
fn connected(c: &Connection) -> Result<Op<Vec<u8>>> {
    Ok(c.send(vec![0]).post()?)
}
fn spawn<F: Future + Send + 'static>(_: F)
where
    F::Output: Send + 'static,
{
}
fn tasks(ep: Endpoint, p: Peer, pool: Pool, region: MemoryRegion<u64>, remote: RemoteRegion<u64>) {
    spawn(async move {
        let r = ep.recv(vec![0u8; 8]).tag(1).await?;
        ep.send(p, r.into_buffer()).await?;
        ep.send(p, Arc::<[u8]>::from([1])).await?;
        ep.recv(pool.take().unwrap()).await?;
        ep.write(p, region.slice(0..4)?, &remote.slice(0..4)?).await?;
        Ok::<_, BoxError>(())
    });
}
fn literal(ep: Endpoint, p: Peer) {
    spawn(async move {
        ep.send(p, b"hello").await?;
        let op = ep.send(p, &b"hello"[..]).post()?;
        op.await?;
        Ok::<_, Error>(())
    });
}
