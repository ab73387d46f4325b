//! Recognises the launcher from the variables that it sets.

use super::{Place, digest, tcp::Master};
use crate::{Error, Result, os::host};
use std::{os::fd::RawFd, str::FromStr, time::Duration};

#[derive(Debug, PartialEq, Eq)]
pub(super) enum Launcher {
    Pmi {
        descriptor: RawFd,
        place: Place,
        local_rank: Option<usize>,
    },
    Pmix,
    Tcp {
        master: Option<Master>,
        place: Place,
        local_rank: Option<usize>,
    },
}

/// A source of variables, in which an empty one counts as unset.
pub(super) struct Environment<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Environment<'_> {
    pub(super) fn of_process() -> Self {
        Self(&|name| Some(std::env::var_os(name)?.to_string_lossy().into_owned()))
    }

    pub(super) fn timeout(&self) -> Result<Option<Duration>> {
        const NAME: &str = "LIBFABRIC_JOB_TIMEOUT";
        let Some(text) = self.text(NAME) else {
            return Ok(None);
        };
        match text.trim_end_matches(['s', 'S']).trim_end().parse::<f64>() {
            Ok(seconds) if seconds > 0.0 => Ok(Some(
                Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX),
            )),
            _ => Err(Error::invalid(format!(
                "{NAME} must be a positive number of seconds, not {text:?}"
            ))),
        }
    }

    /// Launchers nest, and their variables are inherited, so the one that is usually innermost is
    /// tried first.
    pub(super) fn launcher(&self) -> Result<Option<Launcher>> {
        let has = |name| self.text(name).is_some();
        if has("TORCHELASTIC_RUN_ID") && has("RANK") {
            self.tcp().map(Some)
        } else if has("PMI_FD") {
            self.pmi().map(Some)
        } else if has("PMIX_NAMESPACE") {
            Ok(Some(Launcher::Pmix))
        } else if has("RANK") || has("WORLD_SIZE") {
            self.tcp().map(Some)
        } else {
            self.refuse_unreachable_job().map(|()| None)
        }
    }

    fn pmi(&self) -> Result<Launcher> {
        // An `mpiexec` inside a Slurm allocation passes on the `SLURM_LOCALID` of its own proxy.
        let local_rank = match self.number("MPI_LOCALRANKID")? {
            None if self.text("SLURM_PROCID") == self.text("PMI_RANK")
                && self.text("PMI_JOBID").is_some() =>
            {
                self.number("SLURM_LOCALID")?
            }
            given => given,
        };
        Ok(Launcher::Pmi {
            descriptor: self.required("PMI_FD")?,
            place: self.place("PMI_RANK", "PMI_SIZE")?,
            local_rank,
        })
    }

    fn tcp(&self) -> Result<Launcher> {
        let place = self.place("RANK", "WORLD_SIZE")?;
        let master = (place.size > 1).then(|| self.master(place)).transpose()?;
        Ok(Launcher::Tcp {
            master,
            place,
            local_rank: self.number("LOCAL_RANK")?,
        })
    }

    fn master(&self, place: Place) -> Result<Master> {
        let address = self
            .text("MASTER_ADDR")
            .ok_or_else(|| unset("MASTER_ADDR"))?;
        let (host, own_port) = host::split_port(&address);
        let own_port = own_port.map(|digits| digits.parse().unwrap_or(usize::MAX));
        let port = match (own_port, self.number::<usize>("MASTER_PORT")?) {
            (Some(own), Some(port)) if own != port => {
                return Err(Error::invalid(format!(
                    "MASTER_ADDR is {address:?}, but MASTER_PORT is {port}"
                )));
            }
            (own, port) => own.or(port).ok_or_else(|| unset("MASTER_PORT"))?,
        };
        let port = u16::try_from(port)
            .ok()
            .filter(|&port| port != 0)
            .ok_or_else(|| {
                Error::invalid(format!("MASTER_PORT must be from 1 to 65535, not {port}"))
            })?;
        let run = self.text("TORCHELASTIC_RUN_ID").unwrap_or_default();
        Ok(Master {
            host: host.to_owned(),
            port,
            port_has_store: self
                .text("TORCHELASTIC_USE_AGENT_STORE")
                .is_some_and(|value| value == "1" || value.eq_ignore_ascii_case("true")),
            one_host: self.number("LOCAL_WORLD_SIZE")? == Some(place.size),
            job: digest(format!("{port} {run}").as_bytes()),
        })
    }

    /// Several processes that each took itself for a job of one would compute nonsense without a
    /// word.
    fn refuse_unreachable_job(&self) -> Result<()> {
        for (name, advice) in [
            ("PMI_SIZE", "the launcher gave no PMI_FD"),
            (
                "OMPI_COMM_WORLD_SIZE",
                "the launcher gave no PMIX_NAMESPACE",
            ),
            (
                "SLURM_STEP_NUM_TASKS",
                "srun needs --mpi=pmi2 or --mpi=pmix",
            ),
        ] {
            if let Some(size @ 2..) = self.number::<usize>(name)? {
                return Err(Error::invalid(format!(
                    "{name} is {size}, but the other ranks are out of reach: {advice}"
                )));
            }
        }
        if self.text("PMI_PORT").is_some() {
            return Err(Error::unsupported(
                "the launcher offers PMI_PORT, and only PMI_FD is supported",
            ));
        }
        Ok(())
    }

    fn place(&self, rank: &str, size: &str) -> Result<Place> {
        Place::new(self.required(rank)?, self.required(size)?)
            .map_err(|error| error.context(format!("{rank} and {size}")))
    }

    fn text(&self, name: &str) -> Option<String> {
        Some(self.0(name)?.trim().to_owned()).filter(|text| !text.is_empty())
    }

    fn number<T: FromStr>(&self, name: &str) -> Result<Option<T>> {
        let Some(text) = self.text(name) else {
            return Ok(None);
        };
        text.parse().map(Some).map_err(|_| {
            Error::invalid(format!(
                "{name} must be a whole number from 0, not {text:?}"
            ))
        })
    }

    fn required<T: FromStr>(&self, name: &str) -> Result<T> {
        self.number(name)?.ok_or_else(|| unset(name))
    }
}

fn unset(name: &str) -> Error {
    Error::invalid(format!(
        "{name} is not set, though others of the launcher's variables are"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn launcher(variables: &str) -> Option<Launcher> {
        let find = |name: &str| {
            variables
                .split(' ')
                .find_map(|pair| Some(pair.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        };
        Environment(&find).launcher().unwrap()
    }

    #[test]
    fn the_innermost_launcher_wins() {
        let pmi = "PMI_FD=5 PMI_RANK=0 PMI_SIZE=2";
        let tcp = "RANK=0 WORLD_SIZE=1";
        assert!(matches!(
            launcher(&format!("{pmi} {tcp}")),
            Some(Launcher::Pmi { .. })
        ));
        assert!(matches!(
            launcher(&format!("{pmi} PMIX_NAMESPACE=a")),
            Some(Launcher::Pmi { .. })
        ));
        assert!(matches!(
            launcher(&format!("{pmi} {tcp} TORCHELASTIC_RUN_ID=a")),
            Some(Launcher::Tcp { .. })
        ));
        assert_eq!(launcher("SLURM_NTASKS=8 SLURM_PROCID=0 RANK="), None);
    }

    #[test]
    fn the_master_is_read_as_people_write_it() {
        for (variables, host) in [
            ("MASTER_ADDR=node1 MASTER_PORT=80", "node1"),
            ("MASTER_ADDR=node1:80", "node1"),
            ("MASTER_ADDR=\tnode1:80\r MASTER_PORT=080\r", "node1"),
            ("MASTER_ADDR=::1 MASTER_PORT=80", "::1"),
            ("MASTER_ADDR=[::1] MASTER_PORT=80", "::1"),
            ("MASTER_ADDR=[::1]:80", "::1"),
        ] {
            let found = launcher(&format!("RANK=0 WORLD_SIZE=2 {variables}"));
            let Some(Launcher::Tcp {
                master: Some(master),
                ..
            }) = found
            else {
                panic!("{found:?}")
            };
            assert_eq!((&*master.host, master.port), (host, 80));
        }
        let two_ports = |name: &str| {
            Some(
                if name == "MASTER_ADDR" {
                    "node1:80"
                } else {
                    "81"
                }
                .into(),
            )
        };
        let error = Environment(&two_ports)
            .master(Place::new(0, 2).unwrap())
            .unwrap_err();
        assert!(
            error.to_string().contains("but MASTER_PORT is 81"),
            "{error}"
        );
    }

    #[test]
    fn an_inherited_local_rank_is_not_believed() {
        let local_rank = |extra| match launcher(&format!("PMI_FD=5 PMI_RANK=3 PMI_SIZE=4 {extra}"))
        {
            Some(Launcher::Pmi { local_rank, .. }) => local_rank,
            other => panic!("{other:?}"),
        };
        assert_eq!(
            local_rank("SLURM_PROCID=3 SLURM_LOCALID=1 PMI_JOBID=7.0"),
            Some(1)
        );
        assert_eq!(
            local_rank("SLURM_PROCID=0 SLURM_LOCALID=0 MPI_LOCALRANKID=2"),
            Some(2)
        );
        assert_eq!(local_rank("SLURM_PROCID=3 SLURM_LOCALID=0"), None);
    }
}
