// Tasks and class names of a run.

export const getTaskClassNames = (task) => (task.class_names ?? task.classes).map(String);

export const getTaskName = ({ task, domain }) => domain ?? String(task);
/** Return what `getTaskName` names in `tasks`. */
export const getTaskNoun = (tasks) => (tasks[0]?.domain ? "domain" : "task");

/** Return all trained tasks, including a base task that was not scored. */
export function getTrainedTasks({ tasks, details, base }) {
  const scoredTasks = tasks.map((task, index) => ({ ...task, ...details[index] }));
  return base && tasks[0]?.task !== 0 ? [{ ...base.facts, ...base.details }, ...scoredTasks] : scoredTasks;
}

/** Return `{ label, name, task }` for each class, in the run's class order. */
export const getRunClasses = (run) =>
  getTrainedTasks(run).flatMap((task) =>
    getTaskClassNames(task).map((name, index) => ({ label: task.classes[index], name, task: task.task })),
  );
