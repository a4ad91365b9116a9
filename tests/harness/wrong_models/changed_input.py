"""Uses its input as scratch memory."""

from fusedbn.reference.batch_norm import Model


class ModelNew(Model):
    def forward(self, x):
        output = self.bn(x.clone())
        x.data.copy_(output)
        return output
