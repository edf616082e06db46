// Sandboxes that may hold someone's only copy of an agent's work, by the marks of model/protocol/work_marks.py.

const AGREEMENT = "Delete it even if it holds unapplied work";

/** The command that removes the sandbox safely, if it is a pane's or an agent run's. */
function remover({ name, status, tags = {} }) {
  if (status === "pending") return undefined;
  if ("pane" in tags) return "pane-starting" in tags ? undefined : `pinfold pane rm ${name}`;
  const run = /^agent-([0-9a-f]{8})$/.exec(name)?.[1];
  return run && `pinfold agent rm ${run}`;
}

/** The box that a form for deleting the sandbox's files needs, if it needs one. */
export function forceField(sandbox) {
  const command = sandbox && remover(sandbox);
  const hint = `An agent has worked in ${sandbox?.name}. On the machine that started it, "${command}" checks first.`;
  return command && { label: AGREEMENT, check: true, hint };
}

/** Throws unless deleting the sandbox's files loses no work, or that box was ticked. */
export function requireForced(sandbox, force) {
  if (forceField(sandbox) && !force) {
    throw new Error(`${sandbox.name} may have unapplied work, so nothing was deleted. Tick "${AGREEMENT}" to go ahead.`);
  }
}
