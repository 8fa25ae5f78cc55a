# example_variants.py for Snakemake, which cannot go on without a sample, and so is not given the corrupt one.
import example

SAMPLES = ["liver", "lung", "skin"]

rule filter:
    input: "raw.vcf"
    output: "calls.vcf"
    params: least=config["least"]
    shell: "bcftools view -i 'QUAL>={params.least}' -o {output} {input}"

rule joint:
    input: reference="ref.fa", reads=expand("{sample}.bam", sample=SAMPLES)
    output: "raw.vcf"
    shell: "bcftools mpileup -f {input.reference} {input.reads} | bcftools call -mv -o {output}"

rule sort:
    input: "{sample}.sam"
    output: "{sample}.bam"
    shell: "samtools sort -o {output} {input}"

rule align:
    input: index="ref.mmi", reads="{sample}.fq.gz"
    output: temp("{sample}.sam")
    shell: r"gzip -t {input.reads}; minimap2 -ax sr -R '@RG\tID:{wildcards.sample}\tSM:{wildcards.sample}' {input} > {output}"

rule index:
    input: "ref.fa"
    output: "ref.mmi"
    shell: "minimap2 -x sr -d {output} {input}"

rule sequence:
    output: "ref.fa", expand("{sample}.fq.gz", sample=SAMPLES)
    run:
        example.simulate([*SAMPLES, "torn"], config["bases"])
