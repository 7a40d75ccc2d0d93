package ledger

import (
	"fmt"
	"slices"

	v1 "k8s.io/api/core/v1"
	"k8s.io/apimachinery/pkg/types"

	"deckhand/cm/internal/device"
	"deckhand/cm/internal/topology"
)

// A Share names one container's devices of one resource.
type Share struct {
	Pod       types.UID
	Container string
	Resource  v1.ResourceName
}

// Devices returns the share's devices.
func (l *Ledger) Devices(s Share) Devices { return l.pods[s.Pod].Of(s.Container).Devices[s.Resource] }

// A tenure is a pod's hold on one device.
type tenure struct {
	pod   types.UID
	final bool
}

func (l *Ledger) tenures(name v1.ResourceName) map[string]tenure {
	held := map[string]tenure{}
	for pod, grants := range l.pods {
		for _, g := range grants {
			for _, unit := range g.Devices[name].Units {
				held[unit.ID] = tenure{pod, held[unit.ID].final || g.Devices[name].Final}
			}
		}
	}
	return held
}

// exchange gives a pod one device in place of another, in all its containers.
func (l *Ledger) exchange(pod types.UID, name v1.ResourceName, old string, fresh device.Device) {
	for _, g := range l.pods[pod] {
		d := g.Devices[name]
		if i := slices.IndexFunc(d.Units, func(unit device.Device) bool { return unit.ID == old }); i >= 0 {
			d.Units, d.Answer = slices.Clone(d.Units), nil
			d.Units[i] = fresh
			l.pods[pod] = l.pods[pod].WithDevices(g.Container, name, d)
		}
	}
}

// ReplaceSick exchanges the share's devices that are gone or unhealthy for free
// ones. No running container may be using them.
func (l *Ledger) ReplaceSick(s Share, stock device.Stock) error {
	for _, unit := range l.Devices(s).Units {
		if now, _ := stock.Find(unit.ID); now.Healthy {
			continue
		}
		held := l.tenures(s.Resource)
		free := slices.DeleteFunc(slices.Clone(stock.Devices), func(d device.Device) bool {
			_, taken := held[d.ID]
			return taken || !d.Healthy || l.strict() && len(unit.Nodes) > 0 && !d.Near(unit.Nodes)
		})
		if len(free) == 0 {
			return fmt.Errorf("%s: device %q is unhealthy or gone, and %w to replace it", s.Resource, unit.ID, ErrTooFewDevices)
		}
		l.exchange(s.Pod, s.Resource, unit.ID, nearestFirst(free, unit.Nodes)[0])
	}
	return nil
}

func (l *Ledger) strict() bool {
	return l.topology.Policy == topology.Restricted || l.topology.Policy == topology.SingleNode
}

// A Choice is the question to a plugin of which devices it prefers.
type Choice struct {
	Available []string // Must included
	Must      []string
	Size      int
}

// Choice returns what a plugin may choose from for a share that is not final.
// That includes devices with which other pods only hold a place, so that pods
// that arrive together do not narrow each other's choice.
func (l *Ledger) Choice(s Share, stock device.Stock) Choice {
	units, held := l.Devices(s).Units, l.tenures(s.Resource)
	nodes := l.pods[s.Pod].Of(s.Container).Affinity
	if l.topology.Policy == topology.SingleNode && len(l.machine.Nodes) == 1 {
		nodes = nil // The only node is the whole machine.
	}
	c := Choice{Size: len(units)}
	var loose []device.Device
	for _, unit := range units {
		if held[unit.ID].final { // Reused from an init container.
			c.Must = append(c.Must, unit.ID)
		} else {
			loose = append(loose, unit)
		}
	}
	var near, all []string
	for _, d := range stock.Devices {
		t, taken := held[d.ID]
		exchangeable := slices.ContainsFunc(loose, func(unit device.Device) bool { return l.alike(unit, d) })
		if d.Healthy && !t.final && (!taken || exchangeable) {
			if all = append(all, d.ID); d.Near(nodes) {
				near = append(near, d.ID)
			}
		}
	}
	if len(near) > len(loose) && !slices.ContainsFunc(loose, func(unit device.Device) bool { return !unit.Near(nodes) }) {
		all = near
	} else {
		for _, unit := range loose {
			if unit.Near(nodes) {
				c.Must = append(c.Must, unit.ID)
			}
		}
	}
	c.Available = slices.Compact(slices.Sorted(slices.Values(slices.Concat(all, c.Must))))
	return c
}

// alike reports whether two devices hold the same place.
func (l *Ledger) alike(a, b device.Device) bool {
	return l.topology.Policy == topology.None || slices.Equal(a.Nodes, b.Nodes)
}

// Settle makes a share final, with as many of the preferred devices as it can
// have. It changes nothing and returns false if one of them has become final
// elsewhere since the choice was put, in which case it should be put again.
func (l *Ledger) Settle(s Share, stock device.Stock, c Choice, preferred []string) bool {
	preferred = slices.DeleteFunc(slices.Clone(preferred), func(id string) bool {
		return !slices.Contains(c.Available, id) || slices.Contains(c.Must, id)
	})
	held := l.tenures(s.Resource)
	if slices.ContainsFunc(preferred, func(id string) bool { return held[id].final }) {
		return false
	}
	for _, id := range preferred {
		wanted, _ := stock.Find(id)
		units := l.Devices(s).Units
		if !wanted.Healthy || slices.ContainsFunc(units, func(unit device.Device) bool { return unit.ID == id }) {
			continue
		}
		spare := slices.DeleteFunc(slices.Clone(units), func(unit device.Device) bool {
			return slices.Contains(preferred, unit.ID) || slices.Contains(c.Must, unit.ID)
		})
		t, taken := held[id]
		i := slices.IndexFunc(spare, func(unit device.Device) bool { return l.alike(unit, wanted) })
		if i < 0 && (taken || len(spare) == 0) {
			continue
		}
		given := spare[max(i, 0)]
		// The two may be in one pod, so they pass through a name that no device has.
		passing := device.Device{ID: "\x00"}
		l.exchange(s.Pod, s.Resource, given.ID, passing)
		delete(held, given.ID)
		if taken {
			l.exchange(t.pod, s.Resource, id, given)
			held[given.ID] = t
		}
		l.exchange(s.Pod, s.Resource, passing.ID, wanted)
		held[id] = tenure{pod: s.Pod}
	}
	d := l.Devices(s)
	d.Final = true
	l.pods[s.Pod] = l.pods[s.Pod].WithDevices(s.Container, s.Resource, d)
	return true
}

// Answer stores what the plugin said when the share was allocated.
func (l *Ledger) Answer(s Share, answer *device.Answer) {
	if d := l.Devices(s); len(d.Units) > 0 {
		d.Answer = answer
		l.pods[s.Pod] = l.pods[s.Pod].WithDevices(s.Container, s.Resource, d)
	}
}
