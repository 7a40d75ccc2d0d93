package plan

import (
	v1 "k8s.io/api/core/v1"

	"deckhand/agent/internal/podstate"
)

// describeResources reports what a container was given. The run may be nil.
func (p *planner) describeResources(status *v1.ContainerStatus, c podstate.Container, run *podstate.Run) {
	if c.Role == podstate.Ephemeral {
		return
	}
	status.AllocatedResources = c.Resources.Requests
	if run != nil {
		status.Resources = &v1.ResourceRequirements{Requests: c.Resources.Requests, Limits: c.Resources.Limits}
	}
}
