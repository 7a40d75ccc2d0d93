package podnet

import (
	"encoding/json"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
)

// Release 0.1.0 connected pods with the plugins bridge and host-local. Such a
// pod has a lease file, which is named after its address and begins with its
// sandbox's id. It may also have masquerade rules of its own.

func (n Network) hasHostLocalLease(address netip.Addr) bool {
	_, err := os.Lstat(filepath.Join(n.AddressDir(), address.String()))
	return !errors.Is(err, os.ErrNotExist)
}

// hostLocalLeases returns the id of a sandbox for the path of each lease.
func (n Network) hostLocalLeases() (map[string]string, error) {
	entries, err := os.ReadDir(n.AddressDir())
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return nil, err
	}
	leases := map[string]string{}
	for _, entry := range entries {
		if _, err := netip.ParseAddr(entry.Name()); err != nil {
			continue
		}
		path := filepath.Join(n.AddressDir(), entry.Name())
		text, err := os.ReadFile(path)
		if errors.Is(err, os.ErrNotExist) {
			continue
		}
		if err != nil {
			return nil, err
		}
		leases[path], _, _ = strings.Cut(string(text), "\r\n")
	}
	return leases, nil
}

// deleteHostLocalPod has the bridge plugin delete the sandbox's link, lease and rules, if it made them.
func (c *call) deleteHostLocalPod() error {
	leases, err := c.hostLocalLeases()
	if err != nil {
		return err
	}
	for _, id := range leases {
		if id != c.args.ContainerID {
			continue
		}
		type ipam struct {
			Type string `json:"type"`
			Network
		}
		config, err := json.Marshal(struct {
			header
			IPMasq bool `json:"ipMasq"` // whatever --masquerade says now; bridge ignores absent rules and absent tools
			IPAM   ipam `json:"ipam"`
		}{c.header(), true, ipam{"host-local", c.Network}})
		if err != nil {
			return err
		}
		return c.delegate("bridge", config)
	}
	return nil
}

// RemoveLeakedLeases frees the addresses that host-local holds for sandboxes that do not exist.
func (n Network) RemoveLeakedLeases(exists func(sandboxID string) bool) error {
	leases, problem := n.hostLocalLeases()
	for path, id := range leases {
		if !exists(id) {
			problem = errors.Join(problem, os.RemoveAll(path))
		}
	}
	return problem
}
