-- Argo CD's health check for a QuantModel. docs/operations.md says how to install it.
local status = obj.status or {}
local annotations = obj.metadata.annotations or {}

-- An annotation changes no generation, so a restart is told by the status's copy of it.
if status.observedGeneration ~= obj.metadata.generation
  or status.restartedAt ~= annotations["quantserve.dev/restartedAt"] then
  return { status = "Progressing", message = "The operator has yet to see the latest change." }
end

local conditions = {}
for _, condition in ipairs(status.conditions or {}) do
  conditions[condition.type] = condition
end
local stalled, reconciling, ready = conditions.Stalled, conditions.Reconciling, conditions.Ready

if stalled == nil or reconciling == nil or ready == nil then
  return { status = "Progressing", message = "The operator has yet to report." }
elseif stalled.status == "True" then
  return { status = "Degraded", message = stalled.message }
elseif reconciling.status == "True" then
  return { status = "Progressing", message = reconciling.message }
elseif ready.status == "True" or ready.reason == "Stopped" then
  return { status = "Healthy", message = ready.message }
end
return { status = "Degraded", message = ready.message }
