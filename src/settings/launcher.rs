//! The number that a job's launcher gives each process.

/// The variables for a task's number and for their count: of torchrun, Open MPI, MPICH and Slurm.
const VARIABLES: [[&str; 2]; 4] = [
    ["RANK", "WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct JobTask {
    pub task: usize,
    pub tasks: usize,
}

impl JobTask {
    /// The variables are other programs', so values that make no sense are passed over.
    pub(super) fn all() -> Vec<Self> {
        let number =
            |name: &str| Some(std::env::var(name).ok()?.trim().parse::<u32>().ok()? as usize);
        let read =
            |[task, tasks]: [&str; 2]| Some(Self { task: number(task)?, tasks: number(tasks)? });
        VARIABLES.into_iter().filter_map(read).filter(|it| it.task < it.tasks).collect()
    }
}
