// Package device talks to device plugins: it registers them, follows their
// ListAndWatch streams, and makes their calls. It is the half of the kubelet's
// device manager that faces the plugins.
//
// It does not decide which container gets which device. That is done by
// ChooseDevices in package ledger, called from deviceAllocator in package cm.
//
// # Concurrency
//
// All methods of a [Registry] may be called at once. Each registration has a
// goroutine that reads its stream. The newest registration of a resource serves
// it, and an older one that still runs takes over if that one goes. No lock is
// held during a call to a plugin.
package device

import (
	"slices"

	v1 "k8s.io/api/core/v1"
)

// A Device is one unit of an extended resource.
type Device struct {
	ID      string `json:"id"`
	Nodes   []int  `json:"nodes,omitempty"` // NUMA nodes; none if the plugin does not say
	Healthy bool   `json:"-"`
}

// Near reports whether the device is attached to one of the NUMA nodes.
func (d Device) Near(nodes []int) bool {
	return slices.ContainsFunc(d.Nodes, func(node int) bool { return slices.Contains(nodes, node) })
}

// A Presence says whether a resource's plugin is there.
type Presence int

// The presences. Without its plugin, none of a resource's devices is healthy.
const (
	Expected Presence = iota // known from before the agent started, or about to send its first list
	Present                  // it has sent a list, and its stream is open
	Lost                     // its stream has ended
)

// A List is the devices of one resource as its plugin last listed them, sorted by id.
type List struct {
	Presence Presence
	Devices  []Device
}

// Find returns the device with the given id.
func (l List) Find(id string) (Device, bool) {
	i, ok := slices.BinarySearchFunc(l.Devices, Device{ID: id}, byID)
	if !ok {
		return Device{}, false
	}
	return l.Devices[i], true
}

// CountHealthy returns how many of the devices are healthy.
func (l List) CountHealthy() (count int) {
	for _, d := range l.Devices {
		if d.Healthy {
			count++
		}
	}
	return count
}

// An Inventory is every resource that has, or had, a plugin. It is immutable.
type Inventory map[v1.ResourceName]List

// Has reports whether a resource comes from a device plugin, running or not.
func (i Inventory) Has(name v1.ResourceName) bool {
	_, has := i[name]
	return has
}

// An AllocateResponse is what a plugin says that a container needs to use its devices.
type AllocateResponse struct {
	Env         map[string]string `json:"env,omitempty"`
	Mounts      []Mount           `json:"mounts,omitempty"`
	Nodes       []Node            `json:"deviceNodes,omitempty"`
	Annotations map[string]string `json:"annotations,omitempty"`
	CDI         []string          `json:"cdi,omitempty"`
	PreStart    bool              `json:"preStart,omitempty"` // the plugin wants a call before each start
}

// A Mount is a host path that is mounted in a container.
type Mount struct {
	Host      string `json:"host"`
	Container string `json:"container"`
	ReadOnly  bool   `json:"readOnly,omitempty"`
}

// A Node is a device file that is made in a container.
type Node struct {
	Host        string `json:"host"`
	Container   string `json:"container"`
	Permissions string `json:"permissions"`
}
