// twinmac's model of AMD's BUFGCE, for simulation only.
// Modelled: the default synchronous enable, driven from the rising edge. The rest is refused.
// Define LATE_ENABLE as 2 or more, and the enable arrives so many clocks late.
module BUFGCE (
    input I, CE,
    output O
);
    reg enabled = 1'b0, sampled = 1'b0;

`ifdef LATE_ENABLE
    reg [`LATE_ENABLE - 1:0] on_its_way = 0;
    always @(posedge I) on_its_way <= {on_its_way[`LATE_ENABLE - 2:0], CE};
    wire enable = on_its_way[`LATE_ENABLE - 1];
`else
    wire enable = CE;
`endif

    always @(negedge I) {enabled, sampled} <= {enable, 1'b1};
    always @(posedge I)
        if (sampled && enable != enabled) $fatal(1, "BUFGCE: a CE that moves while I is low is not modelled");
    assign O = I & enabled;
endmodule
